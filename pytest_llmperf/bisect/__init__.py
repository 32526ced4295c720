"""Environments, interleaved A/B, and the search for the release that did it."""
