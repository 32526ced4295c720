"""The machines that workers run on: this one, and those that execnet reaches."""
