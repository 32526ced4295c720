"""Sets of packages and commits, made runnable without touching the user's own."""
