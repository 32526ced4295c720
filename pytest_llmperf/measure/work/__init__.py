"""Counting the work of a generation, apart from its timing."""
