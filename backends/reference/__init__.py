"""The float64 reference that parity holds every backend to, and the rounding that it allows."""
