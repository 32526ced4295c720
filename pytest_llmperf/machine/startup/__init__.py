"""Code that runs as another process starts. That may be any Python, so it needs only the standard library."""
