"""Typed values and SQL's operators on them. Nothing here knows of syntax or of rows."""
