"""The files of shuffles and spills, and the routing of rows to partitions."""
