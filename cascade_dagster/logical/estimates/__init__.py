"""Estimates of rows, by which rules choose among plans that give the same result."""
