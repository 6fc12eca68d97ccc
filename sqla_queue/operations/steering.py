"""The planner settings of `planner`, for a statement or two in the application's transaction.

A statement is planned before it runs. So it can put the settings back itself, by selecting
`RESTORED`, which saves a round trip.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from sqlalchemy import ColumnElement, Connection, Text, bindparam, func, select, true

from sqla_queue.operations.planner import INDEX_PLANS
from sqla_queue.sql.elements import constant
from sqla_queue.sql.typing import AnySelect

_NAMES = (*INDEX_PLANS, "plan_cache_mode")
_BEFORE = bindparam("planner_settings", type_=Text)


def _set(name: str, value: ColumnElement[Any]) -> ColumnElement[Any]:
    return func.set_config(constant(name), value, true())


_RESTORE = select(
    func.concat(
        *(
            _set(name, func.split_part(_BEFORE, constant(","), constant(position)))
            for position, name in enumerate(_NAMES, 1)
        )
    )
)
RESTORED = _RESTORE.scalar_subquery().label("restored")


@dataclass(slots=True)
class Steering:
    parameters: dict[str, Any]
    """For a statement that selects `RESTORED`."""
    is_restored: bool = False
    """Set this once such a statement has returned a row."""


@contextmanager
def steered(connection: Connection, *, generic: bool = True) -> Iterator[Steering]:
    """Plan for indexes, and if `generic` only once, as planning takes longer than running."""
    with in_transaction(connection):
        steering = Steering({_BEFORE.key: connection.execute(_swap(generic)).scalar()})
        yield steering
        if not steering.is_restored:
            connection.execute(_RESTORE, steering.parameters)


@cache
def _swap(generic: bool) -> AnySelect:
    settings = {**INDEX_PLANS, "plan_cache_mode": "force_generic_plan" if generic else "auto"}
    before = func.concat_ws(constant(","), *(func.current_setting(constant(n)) for n in _NAMES))
    changes = (_set(name, constant(value)) for name, value in settings.items())
    return select(before, func.concat(*changes))


@contextmanager
def in_transaction(connection: Connection) -> Iterator[None]:
    """Under AUTOCOMMIT, settings and locks would not outlast the statement that took them."""
    if getattr(connection.connection.dbapi_connection, "autocommit", False) is not True:
        yield
        return
    connection.exec_driver_sql("BEGIN")
    try:
        yield
    except BaseException:
        if not connection.invalidated:
            connection.exec_driver_sql("ROLLBACK")
        raise
    connection.exec_driver_sql("COMMIT")
