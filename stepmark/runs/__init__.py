"""A run on one machine, from the parent's side."""
