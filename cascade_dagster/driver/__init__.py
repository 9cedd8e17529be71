"""Runs flows: binds each op, runs its stages, and commits its outputs."""
