"""What a run records of its cells and its machine."""
