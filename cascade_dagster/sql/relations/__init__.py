"""Turns the clauses of a query into logical nodes."""
