"""A user's own PyTorch module: building it, and running it as it is."""
