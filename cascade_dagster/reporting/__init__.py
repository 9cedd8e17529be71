"""What people read of a run: metrics, plans, advice and progress."""
