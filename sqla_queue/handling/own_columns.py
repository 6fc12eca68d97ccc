"""`ctx.enqueued_at` and `ctx.columns`, which a claim leaves out, so that other jobs pay nothing.

The worker's committer reads them when they are first used, for all the jobs that are waiting.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime
from types import MappingProxyType
from typing import Any

from sqlalchemy import Column, Connection, Table, null, select

from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import AnySelect
from sqla_queue.db.keys import key_parameters, key_types, keys_in, looks_up
from sqla_queue.errors import JobNotFound
from sqla_queue.handling.job import ClaimedJob
from sqla_queue.handling.sharing import Read
from sqla_queue.handling.transaction import JobTransaction
from sqla_queue.jobs import steps
from sqla_queue.queries.filters import own_columns
from sqla_queue.schema.columns import QueueColumns, per_model


def of(transaction: JobTransaction) -> tuple[datetime, Mapping[str, Any]]:
    """Return `enqueued_at` and the own columns of the first job.

    An attribute cannot be awaited, so in an async handler or hook this holds up the event loop for
    the read. That task's later jobs are therefore read ahead.
    """
    job = transaction.jobs[0]
    if job.own is None:
        transaction.environment.reading_columns.add(job.task)
        request = _ask(transaction, is_async=False)
        if request.error:
            raise request.error
        if not request.is_served:
            transaction.connect_error = ConnectionError("The job's columns could not be read")
            raise transaction.connect_error
    if job.own is None:
        raise JobNotFound(
            f"Job {job.id} is gone, and its columns with it. If no history is kept, a hook "
            "has to read ctx.columns and ctx.enqueued_at before its yield"
        )
    return job.own


def read_ahead(transaction: JobTransaction) -> None:
    """For an async handler, call this in a greenlet. An error is left for `of()` to meet again."""
    if transaction.jobs[0].own is None:
        _ask(transaction, is_async=transaction.environment.is_async)


def _ask(transaction: JobTransaction, *, is_async: bool) -> Read:
    sharing = transaction.environment.sharing
    assert sharing  # `drain()` has none, and reads each job as it claims it
    with transaction.timeout.paused():
        sharing.ask(request := Read(transaction.jobs[0]), is_async=is_async)
    return request


def read(connection: Connection, c: QueueColumns, jobs: Sequence[ClaimedJob]) -> None:
    """Give jobs their `own` and `checkpoint`. A hook may ask when its job is in history."""
    for table in dict.fromkeys([c.table, c.finished_table]):
        if missing := [job for job in jobs if job.own is None]:
            keys = key_parameters("own", c, [job.key for job in missing])
            for position, state, enqueued_at, *values in connection.execute(
                _select(c, table), keys
            ):
                columns = dict(zip(_by_attribute(c), values, strict=True))
                missing[position - 1].checkpoint = state
                missing[position - 1].own = enqueued_at, MappingProxyType(columns)


@per_model
def _by_attribute(c: QueueColumns) -> dict[str, Column[Any]]:
    """The model's attribute may have another name than its column."""
    names = {column: name for name, column in c.mapper.columns.items()}
    return {names.get(column, column.key): column for column in own_columns(c).values()}


@per_model
def _select(c: QueueColumns, table: Table) -> AnySelect:
    wanted = unnest("own", key_types(c))
    columns = (table.c[each.key] for each in (c.enqueued_at, *_by_attribute(c).values()))
    is_wanted = map(looks_up, (table.c[each.key] for each in c.keys), keys_in(c, wanted))
    checkpoint = steps.checkpoint_of(c.as_jobs, table.c.id) if c.as_jobs else null()
    return select(wanted.c.position, checkpoint, *columns).where(*is_wanted)
