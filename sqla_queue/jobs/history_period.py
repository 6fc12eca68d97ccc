"""The period for which a model chose to keep history, recorded where other services can see it.

Several services may each declare a model for one table, and any of them may drop its history. So
a service records its `__keep_history__` in the registry before it relies on it: when it creates or
migrates the tables, enqueues, claims or maintains. The longest recorded period holds.

A service that chose nothing relies on the default. Its maintenance leaves a note, which lapses with
the last history that it wrote, so that a model that goes on to choose a shorter period gets it.
"""

import math
from datetime import timedelta
from typing import Any

from sqlalchemy import (
    Connection,
    Double,
    Insert,
    MetaData,
    Text,
    cast,
    event,
    func,
    insert,
    literal,
    null,
    select,
)

from sqla_queue.db import registry
from sqla_queue.db.expressions import NOW, AnySelect, constant
from sqla_queue.db.recording import THIS_TRANSACTION, Checks, is_committed, rights
from sqla_queue.loggers import get_logger
from sqla_queue.schema.columns import JobColumns, columns_of, per_model
from sqla_queue.schema.companions import job_tables
from sqla_queue.schema.install import QUEUE
from sqla_queue.schema.mixins import JobMixin

logger = get_logger("sqla_queue.history")

_KIND = registry.Kind.HISTORY_PERIOD
_DEFAULT = registry.Kind.DEFAULT_HISTORY
_MARGIN = timedelta(days=1)
"""A worker goes on finishing jobs after its last note."""


def declared(c: JobColumns) -> float:
    """The model's period in seconds: zero for no history, and infinite for ever.

    Subclasses share the table's history, so the longest of their periods holds.
    """
    return max(map(_period, _family(c)))


def chosen(c: JobColumns) -> float | None:
    """Like `declared()`, but without the models that leave `__keep_history__` at its default."""
    default = JobMixin.__keep_history__
    choosers = (each for each in _family(c) if each.mapper.class_.__keep_history__ is not default)
    return max(map(_period, choosers), default=None)


def recorded(connection: Connection, c: JobColumns) -> float | None:
    """The longest period that any service has recorded."""
    entries = connection.execute(registry.entries(c, _KIND))
    periods = (entry.data["seconds"] for entry in entries)
    return max((math.inf if each is None else each for each in periods), default=None)


def record(connection: Connection, c: JobColumns) -> bool:
    """Record the model's choice. Return false if a rollback could still take the entry away."""
    if (period := chosen(c)) is None:
        return True
    may_read, may_add = connection.execute(rights(c)).one()
    committed = _covering(c, period).with_only_columns(is_committed(c))
    if may_read and any(connection.scalars(committed).all()):
        return True
    if may_read and may_add:
        connection.execute(recording(c, period))
        return False
    if may_read is not None:  # a missing table is reported by whatever needs it next
        logger.warning(
            "Other services may drop history sooner than %s.__keep_history__ says, because this "
            "role cannot tell them. Grant it SELECT and INSERT on %s",
            c.mapper.class_.__name__,
            c.registry.fullname,
        )
    return True


def note_default(connection: Connection, c: JobColumns) -> None:
    """Tell other services if this one relies on the default period."""
    if (period := declared(c)) > (chosen(c) or 0):
        connection.execute(registry.put(c, _DEFAULT), {"name": "", "data": {"seconds": period}})


def noted_default(connection: Connection, c: JobColumns) -> float:
    """The default period while any history may date from a service that relies on it, or zero."""
    entries = registry.entries(c, _DEFAULT).add_columns(
        (NOW - c.registry.c.updated_at).label("age")
    )
    entry = connection.execute(entries).first()
    period: float = entry.data["seconds"] if entry else 0
    return period if entry and entry.age < timedelta(seconds=period) + _MARGIN else 0


def record_now_and_then(connection: Connection, c: JobColumns) -> None:
    """`record()` for busy paths. Once the entry is committed, it is looked for once a minute."""
    if (checks := _checks(c)).is_due(connection) and record(connection, c):
        checks.passed(connection)


def replace(connection: Connection, c: JobColumns) -> None:
    """Forget what any service has recorded, in favour of this model's period."""
    for kind in (_KIND, _DEFAULT):
        connection.execute(registry.remove(c, kind))
    connection.execute(recording(c, declared(c)))


def recording(c: JobColumns, period: float) -> Insert:
    """Add an entry for `period`, unless there is one at least as long.

    This may run in the application's transaction. With a random name, the entry never waits for
    another transaction's, and never collides with one on a logical replica.
    """
    seconds = null() if math.isinf(period) else cast(literal(period), Double)
    data = func.jsonb_build_object(
        constant("seconds"), seconds, constant("transaction"), THIS_TRANSACTION
    )
    entry = select(constant(_KIND), cast(func.gen_random_uuid(), Text), data, NOW)
    return insert(c.registry).from_select(
        ["kind", "name", "data", "updated_at"], entry.where(~_covering(c, period).exists())
    )


def _covering(c: JobColumns, period: float) -> AnySelect:
    seconds = cast(c.registry.c.data.op("->>")(constant("seconds")), Double)
    is_for_ever = seconds.is_(None)
    is_as_long = is_for_ever if math.isinf(period) else is_for_ever | (seconds >= period)
    return select(c.registry.c.name).where(c.registry.c.kind == constant(_KIND), is_as_long)


@per_model
def _checks(c: JobColumns) -> Checks:
    return Checks(c)


def _family(c: JobColumns) -> list[JobColumns]:
    models = (mapper.class_ for mapper in c.mapper.base_mapper.self_and_descendants)
    family = (columns_of(model) for model in models if issubclass(model, JobMixin))
    return [each.as_jobs for each in family if each.as_jobs and each.table is c.table]


def _period(c: JobColumns) -> float:
    return (c.history_seconds or math.inf) if c.keeps_history else 0


@event.listens_for(MetaData, "after_create")
def _after_create_all(metadata: MetaData, connection: object, **_: Any) -> None:
    """This also runs if another service has already created the tables."""
    # A mock engine, which only prints DDL, passes something other than a Connection.
    if isinstance(connection, Connection) and connection.dialect.name == "postgresql":
        for table in job_tables(metadata):
            if c := table.info.get(QUEUE):
                record(connection, c)
