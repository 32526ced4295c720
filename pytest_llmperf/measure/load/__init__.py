"""Requests that overlap: when each is sent, how it is sent, and what the machine did meanwhile."""
