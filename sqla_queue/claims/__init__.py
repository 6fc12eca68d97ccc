"""The claim API: leasing rows from a session, without a worker."""
