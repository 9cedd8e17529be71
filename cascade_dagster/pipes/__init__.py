"""What the user writes: pipes, groupings, sources, sinks and flows."""
