"""The tables that stand beside a queue's table, in the same MetaData and schema."""

import hashlib
from typing import Any
from weakref import WeakKeyDictionary

from sqlalchemy import (
    JSON,
    BigInteger,
    Column,
    DateTime,
    Double,
    Identity,
    Index,
    Integer,
    MetaData,
    PrimaryKeyConstraint,
    Table,
    Text,
    event,
    text,
)
from sqlalchemy.dialects.postgresql import ARRAY, JSONB
from sqlalchemy.schema import SchemaItem, conv
from sqlalchemy.types import NullType

MAX_IDENTIFIER_BYTES = 63

ROLE = "sqla_queue.role"
"""Key in `Table.info`: jobs, rows, or the suffix of a companion, such as history."""

_HISTORY = "sqla_queue.history"
_job_tables: WeakKeyDictionary[MetaData, set[str]] = WeakKeyDictionary()
_LIVE_ONLY = {
    "claim_token",
    "lease_expires_at",
    "cancel_requested",
    "lease_lapsed",
    "isolated",
    "lane_label",
    "unique_until_finished",
    "parents_left",
    "watched",
    "hooked_death_at",
    "expires_after",
}


def registry_table(queue: Table, prefix: str) -> Table:
    """Small facts about the queue as a whole: pauses, live workers, cron ticks, rate windows."""
    return _companion(
        queue,
        "registry",
        Column("kind", Text, nullable=False),
        Column("name", Text, nullable=False),
        Column("data", JSONB(none_as_null=True)),
        Column("updated_at", DateTime(timezone=True), nullable=False),
        key=("kind", "name"),
        prefix=prefix,
    )


def history_table(jobs: Table) -> Table:
    """Finished jobs, partitioned by finish time so that they expire without deletes."""
    history = _companion(
        jobs,
        "history",
        *(_mirror(column) for column in jobs.columns if column.key not in _LIVE_ONLY),
        key=("id", "finished_at"),
        postgresql_partition_by="RANGE (finished_at)",
    )
    jobs.info[_HISTORY] = history.key
    _job_tables.setdefault(jobs.metadata, set()).add(jobs.key)
    return history


def arguments_table(jobs: Table) -> Table:
    """The large arguments of jobs, live or in history. `jobs/large_arguments.py` explains them."""
    return _companion(
        jobs,
        "arguments",
        Column("job_id", BigInteger, nullable=False, autoincrement=False),
        # Unlike JSONB, this is read and written without being converted.
        Column("payload", JSON, nullable=False),
        key=("job_id",),
    )


def signals_table(jobs: Table) -> Table:
    """Requests to check whether waiting jobs can run now. `jobs/signals.py` explains them."""
    name = suffixed(jobs.name, "signals")
    return _companion(
        jobs,
        "signals",
        Column("id", BigInteger, Identity(), nullable=False),
        Column("job_id", BigInteger),
        Column("serial_key", Text),
        Column(
            "transaction_id", BigInteger, server_default=text("pg_current_xact_id()::text::bigint")
        ),
        Column("bookmarked_at", DateTime(timezone=True)),  # see `jobs/bookmarks.py`
        Column("sleeper_id", BigInteger),  # see `jobs/waking.py`
        Index(conv(suffixed(name, "unread")), "transaction_id", "id"),
        Index(
            conv(suffixed(name, "bookmarks")),
            "serial_key",
            "job_id",
            postgresql_where=text("bookmarked_at IS NOT NULL"),
        ),
        key=("id",),
    )


def dependencies_table(jobs: Table) -> Table:
    """Which job waits for which. `state` is "waiting", and later the parent's final status."""
    name = suffixed(jobs.name, "dependencies")
    return _companion(
        jobs,
        "dependencies",
        Column("child_id", BigInteger, nullable=False),
        Column("parent_id", BigInteger, nullable=False),
        Column("state", Text, nullable=False, server_default="waiting"),
        Column("result", JSONB(none_as_null=True)),
        Column("step", BigInteger),  # see `jobs/children.py`
        Index(conv(suffixed(name, "parent")), "parent_id"),
        Index(
            conv(suffixed(name, "awaited")),
            "child_id",
            "step",
            postgresql_where=text("step IS NOT NULL AND state = 'waiting'"),
        ),
        key=("child_id", "parent_id"),
    )


def schedules_table(jobs: Table) -> Table:
    """The schedules that `schedule()` stores. `schedules/advancing.py` ticks them."""
    time = DateTime(timezone=True)
    return _companion(
        jobs,
        "schedules",
        # Names sort as they do in Python, and compare faster than by a language's rules.
        Column("name", Text(collation="C"), nullable=False),
        Column("task", Text, nullable=False),
        Column("cron", Text),
        Column("timezone", Text),
        Column("every", Double),  # in seconds
        Column("payload", JSONB, nullable=False),
        Column("options", JSONB(none_as_null=True)),
        Column("headers", JSONB(none_as_null=True)),
        Column("timed_at", time, nullable=False),  # when it got its present timing
        Column("last_tick", time),
        Column("next_tick", time, nullable=False),
        Column("due_at", time, nullable=False),  # the next tick, or when to try that again
        Column("last_error", Text),
        Column("job_ids", ARRAY(BigInteger)),  # see `schedules/runs.py`
        Index(conv(suffixed(suffixed(jobs.name, "schedules"), "due")), "task", "due_at"),
        key=("name",),
    )


def steps_table(jobs: Table) -> Table:
    """The steps of jobs, live or in history. `jobs/steps.py` explains them."""
    time = DateTime(timezone=True)
    return _companion(
        jobs,
        "steps",
        Column("job_id", BigInteger, nullable=False),
        Column("number", BigInteger, nullable=False),
        Column("claimed_at", time, nullable=False),  # the job's `started_at` when it was written
        Column("started_at", time, nullable=False),
        Column("finished_at", time),
        Column("wake_at", time),
        Column("message_id", BigInteger),
        Column("occurrence", Integer, nullable=False),
        Column("name", Text(collation="C"), nullable=False),
        Column("kind", Text, nullable=False),
        # JSONB would sort a dict's keys, and a replay has to see them in the same order.
        Column("result", JSON(none_as_null=True)),
        Column("error", JSON(none_as_null=True)),
        Column("children", JSON(none_as_null=True)),
        Index(
            conv(suffixed(suffixed(jobs.name, "steps"), "open")),
            "job_id",
            postgresql_where=text("finished_at IS NULL"),
        ),
        key=("job_id", "name", "occurrence"),
    )


def messages_table(jobs: Table) -> Table:
    """The messages that jobs have been sent, and have not taken yet."""
    now = text("statement_timestamp()")
    return _companion(
        jobs,
        "messages",
        Column("id", BigInteger, Identity(), nullable=False),
        Column("job_id", BigInteger, nullable=False),
        Column("sent_at", DateTime(timezone=True), nullable=False, server_default=now),
        Column("name", Text(collation="C"), nullable=False),
        Column("payload", JSON, nullable=False),
        key=("job_id", "name", "id"),
    )


def _companion(
    queue: Table,
    role: str,
    *items: SchemaItem,
    key: tuple[str, ...],
    prefix: str = "",
    **options: Any,
) -> Table:
    name = suffixed(queue.name, prefix + role)
    existing = queue.metadata.tables.get(f"{queue.schema}.{name}" if queue.schema else name)
    if existing is not None and existing.info.get(ROLE) == role:  # a subclass shares its base's
        return existing
    primary_key = PrimaryKeyConstraint(*key, name=conv(suffixed(name, "pkey")))
    return Table(
        name, queue.metadata, *items, primary_key, schema=queue.schema, info={ROLE: role}, **options
    )


def _mirror(column: Column[Any]) -> Column[Any]:
    # The copy has no constraints, because history must accept every job, and its older rows lack a
    # column that is added later.
    required = column.key in ("id", "finished_at")
    return Column(
        column.name, column.type, key=column.key, nullable=not required, autoincrement=False
    )


@event.listens_for(Table, "after_parent_attach")
def _mirror_late_types(_: Table, metadata: MetaData) -> None:
    """A foreign key column has no type until the table that it points to is declared."""
    for jobs in job_tables(metadata):
        history = metadata.tables.get(jobs.info[_HISTORY])
        for kept in () if history is None else history.columns:
            if isinstance(kept.type, NullType):
                kept.type = jobs.c[kept.key].type


def job_tables(metadata: MetaData) -> list[Table]:
    tables = map(metadata.tables.get, _job_tables.get(metadata, ()))
    return [table for table in tables if table is not None and _HISTORY in table.info]


@event.listens_for(Column, "after_parent_attach")
def _mirror_late_column(column: Column[Any], table: Table) -> None:
    """Columns also arrive after the class body, from subclasses and by assignment."""
    history = table.metadata.tables.get(table.info.get(_HISTORY, ""))
    if history is not None and column.key not in history.c and column.key not in _LIVE_ONLY:
        history.append_column(_mirror(column))


def suffixed(name: str, suffix: str) -> str:
    """The name of an index or a table that goes with a queue's table: `name_suffix`.

    PostgreSQL cuts names at 63 bytes, which could make two alike, so a long one gets a hash.
    """
    whole = f"{name}_{suffix}"
    if len(whole.encode()) <= MAX_IDENTIFIER_BYTES:
        return whole
    tail = f"_{hashlib.sha256(name.encode()).hexdigest()[:8]}_{suffix}"
    head = name.encode()[: MAX_IDENTIFIER_BYTES - len(tail.encode())]
    return head.decode(errors="ignore") + tail
