"""Writing a captured module as MindSpore source, and checking that source."""
