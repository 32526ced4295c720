"""Catch LLM inference slowdowns with pytest."""
