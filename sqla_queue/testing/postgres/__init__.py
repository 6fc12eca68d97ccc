"""A real PostgreSQL that lasts as long as a `with` block."""

from sqla_queue.testing.postgres.environment import PostgresUnavailable
from sqla_queue.testing.postgres.scratch import scratch_database, temporary_postgres
from sqla_queue.testing.postgres.server import PostgresServer

__all__ = ["PostgresServer", "PostgresUnavailable", "scratch_database", "temporary_postgres"]
