"""The aggregators. Each says how to reduce rows to a state, how to merge states, and how to finish one."""
