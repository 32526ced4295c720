"""Why it is slow: the work that a generation does, how that changed, and what is known to waste time."""
