"""The methods of a pipe, by topic. `Pipe` inherits them all."""
