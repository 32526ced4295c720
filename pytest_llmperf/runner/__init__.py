"""Measure, judge, measure more."""
