"""The tables: the two mixins, their indexes and companion tables, and a map of their columns."""

from sqla_queue.schema.columns import JobColumns, QueueColumns, RowColumns, columns_of
from sqla_queue.schema.mixins import JobMixin, QueueMixin

__all__ = ["JobColumns", "JobMixin", "QueueColumns", "QueueMixin", "RowColumns", "columns_of"]
