"""Does a memory work, and is it better than the alternatives? `run.evaluate` is the way in."""
