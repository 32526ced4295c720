"""Whether a change can affect a test: its footprint, made after it has passed and checked before it runs."""
