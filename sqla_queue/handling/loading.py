"""Loading a handler's row arguments: with those of other jobs, alone, or under their locks."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sqla_queue.codec.references import Reference
from sqla_queue.db.sqlstate import SERIALIZATION_FAILURE, sqlstate
from sqla_queue.handling import listeners, shared_loads
from sqla_queue.handling.hot_rows import HotRows
from sqla_queue.handling.lost_updates import RowChanged
from sqla_queue.handling.models import model_of
from sqla_queue.handling.row_arguments import RowArgument, RowArguments
from sqla_queue.handling.shared_loads import Wanted
from sqla_queue.handling.sharing import Load
from sqla_queue.internals import sessions as internals

if TYPE_CHECKING:
    from sqla_queue.handling.transaction import JobTransaction


class Loader:
    """Loads for all the jobs of one handler, and learns from them."""

    def __init__(self) -> None:
        self.hot_rows = HotRows()
        self.shared: Mapping[str, Reference] = {}
        """The parameters whose rows the latest job had loaded for it, as the next will too."""

    def wanted_by(self, stored: Mapping[str, Any]) -> list[Wanted]:
        """The rows to load ahead for a job that has these keys in its parameters."""
        return [
            (model_of(reference.mapper), key)
            for name, reference in self.shared.items()
            for key in reference.keys(stored.get(name))
        ]

    def load(
        self,
        transaction: "JobTransaction",
        calls: Sequence[dict[str, Any]],
        references: Mapping[str, Reference],
    ) -> RowArguments:
        """Replace the keys in these keyword arguments with instances."""
        rows = RowArguments(transaction.sync_session, calls, references)
        is_rerun = any(each.conflicts for each in transaction.jobs)
        if is_rerun or self.hot_rows:
            for row in rows.rows:
                row.wants_lock |= is_rerun or row.name in self.hot_rows
        was_shared = False
        if locked := [row for row in rows.rows if row.wants_lock]:
            with transaction.timeout.paused():
                self._lock(transaction, rows, locked)
                rows.load_rest()
        elif transaction.guards:  # a hook has begun the transaction, and may have set it up
            rows.load_rest()
        elif not (was_shared := _load_shared(transaction, rows.rows)):
            with transaction.timeout.paused():
                _load_alone(transaction, rows)
        self.shared = references if was_shared else {}
        rows.hand_over()
        return rows

    def _lock(
        self, transaction: "JobTransaction", rows: RowArguments, locked: list[RowArgument]
    ) -> None:
        self.hot_rows.add([row.name for row in locked if row.name in self.hot_rows])
        transaction.take_turns(locked)
        try:
            rows.lock()
        except Exception as error:
            # The row changed while it waited for the lock. The handler hasn't begun, so try again.
            if sqlstate(error) == SERIALIZATION_FAILURE:
                raise RowChanged from error
            raise
        transaction.claims.refuse_cancelled()
        for row in locked:
            row.is_locked = True


def _load_shared(transaction: "JobTransaction", rows: list[RowArgument]) -> bool:
    """Load those that can be loaded with the rows of other jobs. Were they all?"""
    session, sharing = transaction.sync_session, transaction.environment.sharing
    first = transaction.jobs[0]
    found, first.loaded = first.loaded or {}, None
    if sharing is None or not listeners.observed(session).isdisjoint(listeners.LOAD):
        return False
    models = {row.model for row in rows}
    models = {
        each
        for each in models
        if shared_loads.can_share(each) and sharing.suits(session, each.mapper, Load)
    }
    sharable = [row for row in rows if row.model in models]
    if missing := [(row.model, row.key) for row in sharable if (row.model, row.name) not in found]:
        with transaction.timeout.paused():
            found |= sharing.load(missing, is_async=transaction.environment.is_async)
    for row in sharable:
        if values := found.get((row.model, row.name)):
            shared_loads.build(session, row, values)
    return all(row.instance is not None for row in rows)


def _load_alone(transaction: "JobTransaction", rows: RowArguments) -> None:
    rows.load_rest()
    # At a stricter isolation level, the rows belong in the snapshot of the handler's other work.
    must_stay = any(guard.has_written or guard.has_snapshot for guard in transaction.guards)
    if transaction.guards and not must_stay and internals.is_clean(transaction.sync_session):
        transaction.release_connection()
        transaction.sync_session.begin()
