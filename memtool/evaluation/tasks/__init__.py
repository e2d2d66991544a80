"""One file for each task. config.py lists them."""
