"""A child pytest, which measures."""
