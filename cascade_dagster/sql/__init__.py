"""SQL in DuckDB's dialect, lowered to the same logical nodes as pipes."""
