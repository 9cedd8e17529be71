"""What an op takes from its earlier runs and leaves for the next: cached results, loads and remembered calls."""
