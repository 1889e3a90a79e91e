"""Results in, tables and pages out. Nothing here runs a model."""
