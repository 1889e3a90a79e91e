"""The files that users keep: results, weights and gate.json."""
