"""Worker processes: starting them, calling them, and stopping them between turns."""
