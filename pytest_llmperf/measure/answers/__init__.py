"""Taking down what a target answers, off the clock."""
