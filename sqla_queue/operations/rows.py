"""Putting an application's own row in its queue."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from sqlalchemy.orm import Session
from sqlalchemy.orm.attributes import instance_state, set_committed_value

from sqla_queue.operations.announce import announce
from sqla_queue.operations.buffer import Connect
from sqla_queue.schema.columns import RowColumns
from sqla_queue.schema.install import require_postgresql
from sqla_queue.sql import enqueue as enqueue_sql
from sqla_queue.sql.elements import key_parameters


@dataclass(eq=False, slots=True)
class NewRow:
    columns: RowColumns
    row: object
    parameters: dict[str, Any]

    @property
    def writer(self) -> Any:
        return _write_buffered


def _write_buffered(session: Session, connect: Connect, entries: Sequence[NewRow]) -> None:
    for (c, parameters), alike in groupby(entries, lambda new: (new.columns, new.parameters)):
        states = (instance_state(new.row) for new in alike)
        # A row that was expunged or deleted since is enqueued no more than it is saved.
        saved = [state for state in states if state.persistent]
        connection = connect(c.mapper)
        require_postgresql(connection.dialect)
        keys = key_parameters("rows", c, [state.identity or () for state in saved])
        for row in connection.execute(enqueue_sql.enqueue_rows(c), keys | parameters).mappings():
            instance = saved[row["position"] - 1].object
            for name in row.keys() - {"position"}:
                set_committed_value(instance, name, row[name])
        announce(session, c)
