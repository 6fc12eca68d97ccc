"""A real PostgreSQL that lasts as long as a `with` block."""

from .errors import PostgresUnavailable
from .scratch import scratch_database
from .server import PostgresServer
from .temporary import temporary_postgres

__all__ = ["PostgresServer", "PostgresUnavailable", "scratch_database", "temporary_postgres"]
