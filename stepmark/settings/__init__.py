"""What users can set: options, [tool.stepmark], sweeps and shards."""
