"""Two sides, timed in pairs of processes."""
