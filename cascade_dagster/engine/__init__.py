"""Runs an op: binds its sources, lowers it to tasks shuffle by shuffle, and commits its outputs."""
