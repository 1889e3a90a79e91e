"""The PyTorch backend, and the float64 reference that every backend is checked against."""
