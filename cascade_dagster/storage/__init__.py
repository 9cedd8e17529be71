"""Files: finding them, reading and writing their formats, and committing outputs."""
