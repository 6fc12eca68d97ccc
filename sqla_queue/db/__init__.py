"""Tools for PostgreSQL that know no feature of the queue."""
