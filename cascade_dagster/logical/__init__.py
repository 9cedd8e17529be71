"""A flow as a value: its nodes, their schemas, the cut into ops, and the rules that rewrite it."""
