"""Where tasks run. A runner only submits, waits and cancels; the engine decides what to run and what to retry."""
