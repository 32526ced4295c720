"""Two sides, measured in turns in fresh processes."""
