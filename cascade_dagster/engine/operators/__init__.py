"""The operators that tasks are made of. Each streams batches, and holds no more than its task allows."""
