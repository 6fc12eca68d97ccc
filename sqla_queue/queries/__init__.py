"""Reading jobs, at a cost that does not grow with the tables."""
