"""Adopting what plain SQL has enqueued with a step left out, so that it runs as meant.

- A job with a serial key has to wait for its turn, and to leave a signal.
- A queued row that has only been given its status needs a due time.

Claims pass over both until then. An index that is nearly always empty finds them.
"""

from functools import partial

from sqlalchemy import Connection, Executable, func, insert, null, select, text, true

from sqla_queue.db.arrays import unnest
from sqla_queue.db.citus import as_subquery
from sqla_queue.db.expressions import NOW, AnySelect, Condition, constant, update_queue
from sqla_queue.db.keys import key_parameters, key_types, same_row
from sqla_queue.db.narrowing import narrow
from sqla_queue.db.savepoints import savepoint
from sqla_queue.db.sqlstate import is_refusal
from sqla_queue.schema.columns import Key, QueueColumns, per_model
from sqla_queue.schema.indexes import UNADOPTED

BATCH = 5_000


def is_in_turn(c: QueueColumns) -> list[Condition]:
    """What keeps a claim from a pending job that has yet to be adopted."""
    if not (jobs := c.as_jobs):  # a row without a due time is never due
        return []
    return [jobs.serial_key.is_(None) | (jobs.watched & jobs.finished_at.is_(None))]


def has_unadopted(c: QueueColumns) -> Condition:
    return _unadopted(c).exists()


def adopt(connection: Connection, c: QueueColumns) -> int:
    """Adopt a batch in the caller's transaction, and return how many."""
    keys = [tuple(key) for key in connection.execute(_lock_unadopted(c))]
    # A row that the database refuses stays as it is, and is found to be stuck.
    return len(keys) - len(narrow(keys, partial(_adopt_all, connection, c), is_refusal))


def _unadopted(c: QueueColumns) -> AnySelect:
    return select(*c.keys).where(text(UNADOPTED[c.role])).correlate(None)


@per_model
def _lock_unadopted(c: QueueColumns) -> AnySelect:
    unadopted = _unadopted(c).limit(constant(BATCH))
    return unadopted.with_for_update(key_share=True, skip_locked=True)


def _adopt_all(connection: Connection, c: QueueColumns, keys: list[Key]) -> None:
    with savepoint(connection):
        connection.execute(_adopt(c), key_parameters("rows", c, keys))


@per_model
def _adopt(c: QueueColumns) -> Executable:
    chosen = same_row(c, unnest("rows", key_types(c)))
    if not (jobs := c.as_jobs):
        times = {c.run_at: NOW, c.enqueued_at: func.coalesce(c.enqueued_at, as_subquery(NOW))}
        return update_queue(c, {**times, c.finished_at: null()}).where(chosen)
    waits = {c.status: constant("waiting"), jobs.watched: true(), c.finished_at: null()}
    adopted = update_queue(c, waits).where(chosen).returning(jobs.serial_key).cte("_adopted")
    return insert(jobs.signals).from_select(["serial_key"], select(adopted).distinct())
