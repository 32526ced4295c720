"""Warm-up and trials: from a workload and a target to the times of one process."""
