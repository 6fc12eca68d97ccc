"""Looking at a queue, at a cost that does not grow with its tables."""
