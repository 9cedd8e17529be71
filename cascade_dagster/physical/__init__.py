"""The physical plan: a graph of stages, chosen from a logical plan, statistics and a budget."""
