"""What a measurement depends on: all that the worker and its children read, run and connect to."""
