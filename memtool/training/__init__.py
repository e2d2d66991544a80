"""One training loop on accelerate, for every method."""
