"""Ratios of times, their intervals, and verdicts on them."""
