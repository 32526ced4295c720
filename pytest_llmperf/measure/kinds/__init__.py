"""A file for each kind of measurement."""
