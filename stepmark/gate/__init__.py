"""The performance gate: two sides take turns, and their times give a verdict."""
