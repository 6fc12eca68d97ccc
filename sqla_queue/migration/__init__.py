"""Teaches Alembic's autogenerate about queues, as soon as something imports Alembic."""

from sqla_queue.migration.importing import import_after

import_after("alembic", "sqla_queue.migration.comparators")
