"""The rows that belong to a job wherever it is, live or in history, and that go when it goes."""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import CTE, Table, delete

from sqla_queue.db.keys import looks_up
from sqla_queue.schema.columns import JobColumns
from sqla_queue.schema.companions import ROLE


def tables(c: JobColumns) -> tuple[Table, ...]:
    return c.arguments, c.steps, c.messages


def forgetting(job_id: Any, in_tables: Iterable[Table]) -> list[CTE]:
    """Delete what belongs to the jobs in this column."""
    return [
        delete(table).where(looks_up(table.c.job_id, job_id)).cte(f"_without_{table.info[ROLE]}")
        for table in in_tables
    ]
