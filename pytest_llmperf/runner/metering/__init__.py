"""Inside the process that measures: from the arguments of a test to its verdicts."""
