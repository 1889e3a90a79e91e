"""Specs as the gate's benchmarks."""
