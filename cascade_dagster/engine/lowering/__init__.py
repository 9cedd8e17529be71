"""Turns core nodes into tasks. It runs shuffles as it goes, so that each choice rests on the sizes measured so far."""
