"""Each of these runs in a worker, and plants faults there."""
