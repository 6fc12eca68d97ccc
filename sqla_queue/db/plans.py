"""Planner settings for the queue's own statements.

A queue's table swings between empty and huge, so its statistics are usually wrong, and a prepared
statement keeps whatever plan suited the empty table. Every one of ours is written for an index.

The worker's connections keep these settings. In the application's transaction they last for a
statement or two. A statement is planned before it runs, so it can put them back itself by
selecting `RESTORED`, which saves a round trip.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property

from sqlalchemy import Connection, Text, literal_column
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from sqla_queue.db.transactions import in_transaction


@dataclass(frozen=True)
class Plans:
    settings: dict[str, str]

    @cached_property
    def statement(self) -> str:
        """Saves the present settings and makes these. It has no columns, so no result to build."""
        present = ", ".join(f"current_setting('{name}')" for name in _NAMES)
        wanted = {name: f"'{value}'" for name, value in self.settings.items()}
        changes = _setting({_SAVED: f"concat_ws(',', {present})"} | wanted)
        return f"SELECT WHERE {changes} IS NULL"


FRESH_PLANS = Plans({"enable_seqscan": "off", "enable_bitmapscan": "off", "jit": "off"})
"""For a statement whose best plan depends on its parameters."""
KEPT_PLANS = Plans(FRESH_PLANS.settings | {"plan_cache_mode": "force_generic_plan"})
"""Planning takes longer than running."""
CLAIM_PLANS = Plans(KEPT_PLANS.settings | {"enable_sort": "off", "enable_incremental_sort": "off"})
"""Or else an application's index on `run_at` or `queue` could take the claim index's place."""

_NAMES = tuple(CLAIM_PLANS.settings)
_SAVED = "sqla_queue.planner"
"""A setting of our own, which holds the others' values meanwhile."""


def _setting(values: dict[str, str]) -> str:
    changes = (f"set_config('{name}', {value}, true)" for name, value in values.items())
    return f"concat({', '.join(changes)})"


_RESTORE = "SELECT " + _setting(
    {name: f"split_part(current_setting('{_SAVED}'), ',', {n})" for n, name in enumerate(_NAMES, 1)}
)
RESTORED = literal_column(f"({_RESTORE})", Text).label("restored")


@dataclass(slots=True)
class Steering:
    is_restored: bool = False
    """Set this once a statement that selects `RESTORED` has returned a row."""


@contextmanager
def steered(connection: Connection, plans: Plans = KEPT_PLANS) -> Iterator[Steering]:
    """Such blocks cannot be nested."""
    with in_transaction(connection):
        # On a bare cursor it takes half the time. Whatever fails it fails the next statement too.
        with suppress(connection.dialect.loaded_dbapi.Error):
            connection.connection.cursor().execute(plans.statement)
        try:
            yield (steering := Steering())
        except Exception as error:
            if not isinstance(error, DBAPIError):  # then the transaction may go on
                with suppress(SQLAlchemyError):
                    connection.exec_driver_sql(_RESTORE).close()
            raise
        if not steering.is_restored:
            connection.exec_driver_sql(_RESTORE).close()
