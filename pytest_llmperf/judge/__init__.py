"""From times to verdicts, as pure functions."""
