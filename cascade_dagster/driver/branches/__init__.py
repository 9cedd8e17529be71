"""Branches: a storage that reads what it has not made from a parent, and writes nothing outside itself."""
