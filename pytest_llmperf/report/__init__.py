"""Outcomes as text."""
