"""Finding jobs that would wait for ever, because the job they wait for was deleted by hand.

A waiting job is looked at only when a row in the signals table asks for it, and a plain DELETE
inserts none. This sweep inserts the signals that were missed.
"""

from collections.abc import Callable

from sqlalchemy import Connection, bindparam, exists, func, select, true

from sqla_queue.db.expressions import AnySelect, constant
from sqla_queue.db.keys import looks_up
from sqla_queue.jobs import signals
from sqla_queue.schema.columns import JobColumns, per_model

BATCH = 5_000
"""The index entries that one step reads for serial keys, and again for parents."""

_Search = Callable[[JobColumns, bool], AnySelect]
"""Selects each serial key or parent, whether it seems to need a signal, and the entries read."""


class Sweep:
    """Goes round all serial keys and all parents, a bounded step at a time."""

    def __init__(self, c: JobColumns) -> None:
        self._columns = c
        self._positions: dict[_Search, object] = {}
        """Where each search of this round goes on, if it has not reached its end."""

    def step(self, connection: Connection) -> bool:
        """Search one batch, and return whether this round has more. A spare signal is harmless."""
        c = self._columns
        positions = self._positions or dict.fromkeys((_serial_keys, _parents))
        missed: dict[_Search, list[object]] = {_serial_keys: [], _parents: []}
        going_on = {}
        for search, after in positions.items():
            rows = connection.execute(search(c, after is None), {"after": after}).all()
            missed[search] = [name for name, is_missed, _ in rows if is_missed]
            if sum(entries for _, _, entries in rows) == BATCH:
                going_on[search] = rows[-1][0]
        if any(missed.values()):
            signals.send(connection, c, missed[_parents], missed[_serial_keys])
        self._positions = going_on
        return bool(going_on)


@per_model
def _serial_keys(c: JobColumns, from_start: bool) -> AnySelect:
    """Select the next serial keys, and whether all the jobs of each are waiting."""
    is_next = c.serial_key.is_not(None) if from_start else c.serial_key > bindparam("after")
    entries = (
        select(c.serial_key, c.status)
        .where(is_next, c.status != constant("dead"))
        .order_by(c.serial_key, c.status)
        .limit(constant(BATCH))
        .subquery()
    )
    all_wait = func.bool_and(entries.c.status == constant("waiting"))
    key = entries.c.serial_key
    return select(key, all_wait, func.count()).group_by(key).order_by(key)


@per_model
def _parents(c: JobColumns, from_start: bool) -> AnySelect:
    """Select the next parents, and whether each is gone although children still wait for it."""
    edge = c.dependencies.c
    edges = (
        select(edge.parent_id, edge.state)
        .where(true() if from_start else edge.parent_id > bindparam("after"))
        .order_by(edge.parent_id)
        .limit(constant(BATCH))
        .subquery()
    )
    parent = edges.c.parent_id
    is_awaited = func.bool_or(edges.c.state == constant("waiting"))
    has_left = ~exists().where(looks_up(c.id, parent)).correlate(edges)
    return select(parent, is_awaited & has_left, func.count()).group_by(parent).order_by(parent)
