"""What only another process can do for a worker: renew its leases, kill it, replace it."""
