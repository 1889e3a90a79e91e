"""What the gate runs in a worker around a user's own code and tests."""
