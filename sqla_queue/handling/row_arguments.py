"""The rows that a handler is given: loading them, locking them, and checking them at each flush."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby
from operator import attrgetter
from typing import Any

from sqlalchemy import Connection, select
from sqlalchemy.orm import NO_VALUE, InstanceState, Session, SessionTransaction
from sqlalchemy.orm.attributes import instance_state

from sqla_queue.codec.references import Reference, load_one
from sqla_queue.db.citus import is_citus
from sqla_queue.db.citus_recovery import has_unfinished_commits
from sqla_queue.db.sessions import as_write
from sqla_queue.errors import Abort, Snooze
from sqla_queue.handling import lost_updates
from sqla_queue.handling.hot_rows import RowName
from sqla_queue.handling.listeners import has_listeners
from sqla_queue.handling.lost_updates import Reads, changed_columns, differs
from sqla_queue.handling.models import Model, model_of
from sqla_queue.schema.columns import Key

_PAUSE_FOR_RECOVERY = 1.0


class RowArgument:
    __slots__ = ("instance", "is_locked", "key", "model", "name", "reads", "state", "wants_lock")

    def __init__(self, model: Model, key: Key, name: RowName) -> None:
        self.model, self.key, self.name = model, key, name
        self.instance: object = None
        self.wants_lock = False
        self.is_locked = False
        """The open transaction has held its lock since the values were loaded."""

    def watch(self, instance: object) -> None:
        """Give it its instance, and start to note what is read of that."""
        self.instance = instance
        self.state: InstanceState[Any] = instance_state(instance)
        known = vars(instance)
        self.reads: Reads = known if isinstance(known, Reads) else Reads(instance)
        self.model, self.key = self.reads.model, self.state.identity or self.key

    def is_still_used(self) -> bool:
        """Does anything else hold its instance? The session does so only while that is changed."""
        self.instance = None
        self.instance = self.state.obj()
        return self.instance is not None

    def at_risk(self, *, is_deleted: bool) -> dict[str, Any]:
        """What the handler read of the columns that it is about to overwrite."""
        seen = self.reads.seen
        if is_deleted:
            return dict(seen)
        return {key: seen[key] for key in changed_columns(self.state, self.model) if key in seen}


Stored = dict[RowArgument, dict[str, Any] | None]


class RowArguments:
    def __init__(
        self, session: Session, calls: Sequence[dict[str, Any]], references: Mapping[str, Reference]
    ) -> None:
        self._session = session
        self._places: list[tuple[dict[str, Any], str, Reference, list[RowArgument]]] = []
        named: dict[tuple[RowName, Model], RowArgument] = {}
        for call in calls:
            for parameter, reference in references.items():
                model, rows = model_of(reference.mapper), []
                for key in reference.keys(call[parameter]):
                    name = model.row_name(key)
                    row = named.setdefault((name, model), RowArgument(model, key, name))
                    row.wants_lock |= reference.locked
                    rows.append(row)
                self._places.append((call, parameter, reference, rows))
        self.rows = sorted(named.values(), key=attrgetter("name"))
        self.flushing: Stored = {}
        """The unlocked rows of the flush that is under way, with what they held before it."""
        self._deleted: Container[object] = ()
        self._written: dict[tuple[RowArgument, str], tuple[SessionTransaction | None, Any]] = {}
        """Each column that this transaction has written: in which savepoint, and what was read."""
        self._results: dict[InstanceState[Any], RowArgument] | None = None
        """The rows from steps' results that have changed since the last commit, if steps gave any.

        A handler may keep thousands, so the others are known only by their instances' `Reads`.
        """

    def load_rest(self) -> None:
        """Load the rows that have no instance yet, through the job's own session."""
        missing = [row for row in self.rows if row.instance is None]
        for model, rows in _by_model(missing):
            found = self._load_together(model, rows) if len(rows) > 1 else {}
            for row in rows:
                instance = found.get(repr(row.key))
                row.watch(self._load_one(model, row.key) if instance is None else instance)
                row.is_locked &= row.model.mapper.tables == model.mapper.tables
                if row.model.runs_code_on_load:  # which has read who knows what
                    row.reads.read_all()

    def hand_over(self) -> None:
        """Put the instances in the place of their keys."""
        for call, parameter, reference, rows in self._places:
            call[parameter] = reference.argument(call[parameter], [row.instance for row in rows])

    def add(self, more: "RowArguments") -> None:
        """Guard the rows of a step's result too, for as long as the handler keeps them."""
        self.rows = [row for row in self.rows if row.is_still_used()]
        known = {row.state for row in self.rows}
        self.rows += [row for row in more.rows if row.wants_lock and row.state not in known]
        self.rows.sort(key=attrgetter("name"))
        self._results = self._results or {}

    def guarded(self) -> list[RowArgument]:
        """The rows whose changes have to be checked."""
        if self._results is None:
            return self.rows
        for row in self._results_among(chain(self._session.dirty, self._session.deleted)):
            self._results.setdefault(row.state, row)
        return sorted([*self.rows, *self._results.values()], key=attrgetter("name"))

    def in_session(self) -> list[RowArgument]:
        """All the rows that the handler was given, and still has."""
        instances = () if self._results is None else self._session.identity_map.values()
        rows = [row for row in self.rows if row.state.persistent]
        return rows + list(self._results_among(instances))

    def _results_among(self, instances: Iterable[object]) -> Iterator[RowArgument]:
        known = {row.state for row in self.rows}
        for instance in instances:
            state = instance_state(instance)
            if isinstance(reads := state.dict, Reads) and state.identity and state not in known:
                row = RowArgument(reads.model, state.identity, reads.model.row_name(state.identity))
                row.watch(instance)
                yield row

    def lock(self, connection: Connection | None = None) -> None:
        """Lock the rows that want it, or only those of them that are behind `connection`."""
        for model, rows in _by_model([row for row in self.rows if row.wants_lock]):
            bind = self._session.get_bind(**as_write(model.mapper))
            is_there = connection is None or connection.engine is bind.engine
            if is_there and self._is_in_postgresql(model):
                keys = [row.key for row in rows]
                lost_updates.lock(connection or self._connection(model), model, keys)

    def check_before_flush(self) -> list[RowArgument]:
        """Lock the rows that are about to be written, and return those that have changed."""
        self.flushing = {row: {} for row in self.to_write()}
        self._read_stored(list(self.flushing), self._to_compare, self.flushing)
        return self._changed()

    def check_after_flush(self) -> list[RowArgument]:
        """Look again, since mapper listeners read and change columns in the middle of a flush."""
        changed = self._changed()
        savepoint = self._session.get_nested_transaction()
        for row in self.guarded():
            for key in changed_columns(row.state, row.model):
                self._written.setdefault((row, key), (savepoint, row.reads.seen.get(key, NO_VALUE)))
        return changed

    def note_commit(self) -> None:
        """The handler goes on after this commit, so later checks compare with what it stored."""
        written: dict[RowArgument, set[str]] = {}
        for row, key in self._written:
            if key in row.reads.seen:
                written.setdefault(row, set()).add(key)
        stored: Stored = {}
        self._read_stored(list(written), written.__getitem__, stored)
        for row, values in stored.items():
            for key, value in row.model.converted(values or {}).items():
                if key in written[row]:
                    row.reads.note(key, value)
        self._written.clear()

    def note_written(self, writes: Iterable[tuple[InstanceState[Any], Mapping[str, Any]]]) -> None:
        """Like `note_commit()`, for values that were committed outside the session."""
        for state, values in writes:
            if isinstance(reads := state.dict, Reads):
                for key in reads.seen.keys() & values.keys():
                    reads.note(key, values[key])
        self._forget_results()

    def note_rollback(self, savepoint: SessionTransaction | None) -> None:
        """Forget the writes that a rollback undid: those since `savepoint`, or all if it is `None`.

        Their locks are gone, so later checks compare with what was read before those writes.
        """

        def is_undone(inner: SessionTransaction | None) -> bool:
            return inner is savepoint or (inner is not None and is_undone(inner.parent))

        for (row, key), (inner, seen) in list(self._written.items()):
            if is_undone(inner):
                row.reads.go_back(key, seen)
                del self._written[row, key]

    def note_end(self) -> None:
        if self._written:  # or else note_commit() would have taken them
            self.note_rollback(None)
        for row in self.rows:
            row.is_locked = False
        self._forget_results()

    def _forget_results(self) -> None:
        if self._results:
            self._results.clear()

    def to_write(self) -> list[RowArgument]:
        """The unlocked rows that the next flush would write."""
        session = self._session
        deleted = self._deleted = session.deleted
        return [
            row
            for row in self.guarded()
            if (row.state.modified or row.instance in deleted)
            and not (row.is_locked or row.state.deleted)
            # By key, since a handler may expunge its instance, change it and merge it back.
            and (row.state.key and row.state.key in session.identity_map)
        ]

    def _to_compare(self, row: RowArgument) -> set[str]:
        if has_listeners(row.model.mapper.dispatch, ["before_update"]):
            return row.model.columns.keys() & row.reads.keys() | row.reads.seen.keys()
        return set(self._unverified(row))

    def _unverified(self, row: RowArgument) -> dict[str, Any]:
        """Nobody else can have changed a column since this transaction wrote it."""
        at_risk = row.at_risk(is_deleted=row.instance in self._deleted)
        return {key: seen for key, seen in at_risk.items() if (row, key) not in self._written}

    def _changed(self) -> list[RowArgument]:
        changed = []
        for row, stored in self.flushing.items():
            seen = {k: v for k, v in self._unverified(row).items() if stored is None or k in stored}
            if seen and differs(row.model, seen, stored):
                changed.append(row)
        return changed

    def _read_stored(
        self, rows: list[RowArgument], columns_of: Callable[[RowArgument], set[str]], into: Stored
    ) -> None:
        for model, alike in _by_model(rows):
            columns = set().union(*map(columns_of, alike))
            if columns and self._is_in_postgresql(model):
                keys = [row.state.identity or row.key for row in alike]
                found = lost_updates.lock(self._connection(model), model, keys, columns)
                into.update(zip(alike, map(found.get, keys), strict=True))

    def _load_one(self, model: Model, key: Key) -> object:
        """After a crash, a node of Citus may hide a committed row until it has been recovered."""
        try:
            return load_one(self._session, model.mapper, key)
        except Abort:
            if not (self._is_in_postgresql(model) and is_citus(self._connection(model))):
                raise
        if has_unfinished_commits(self._connection(model)):
            raise Snooze(_PAUSE_FOR_RECOVERY)
        return load_one(self._session, model.mapper, key)

    def _load_together(self, model: Model, rows: list[RowArgument]) -> dict[str, object]:
        query = (
            select(model.mapper).where(model.has_key()).execution_options(populate_existing=True)
        )
        return {
            repr(instance_state(instance).identity): instance
            for parameters in model.key_lists([row.key for row in rows])
            for instance in self._session.scalars(query, parameters).unique(id)
        }

    def _is_in_postgresql(self, model: Model) -> bool:
        """A row in a second database of another kind is only loaded."""
        return self._session.get_bind(**as_write(model.mapper)).dialect.name == "postgresql"

    def _connection(self, model: Model) -> Connection:
        return self._session.connection(bind_arguments=as_write(model.mapper))


def _by_model(rows: list[RowArgument]) -> Iterator[tuple[Model, list[RowArgument]]]:
    return ((model, list(alike)) for model, alike in groupby(rows, attrgetter("model")))
