"""Expression graphs: the closed list of ops, nodes, and derivatives by Taylor mode."""
