"""Who computes: the adapters, their registry and the worker process."""
