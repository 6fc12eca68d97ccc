"""What can happen to a job, one feature a file. These functions never commit."""
