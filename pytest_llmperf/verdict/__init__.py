"""Pure statistics: times in, metrics and verdicts out. No clock, file or printing."""
