"""What a handler has left in its session, as plain values that another thread can write.

The session itself is not touched. So whenever its changes cannot be written together with those
of other jobs, it still flushes them in a transaction of its own, and the handler never runs twice
for that. Only what a flush would write as one statement for each object is taken this way.
"""

from collections.abc import Iterator, Sequence
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

from sqlalchemy import Column, Dialect
from sqlalchemy.orm import MANYTOONE, InstanceState, PassiveFlag, RelationshipProperty, Session
from sqlalchemy.orm.attributes import History, instance_state
from sqlalchemy.sql import ClauseElement

from sqla_queue.handling.listeners import has_listeners
from sqla_queue.handling.lost_updates import changed_columns
from sqla_queue.handling.models import Model, is_custom, model_of
from sqla_queue.handling.row_arguments import RowArgument
from sqla_queue.internals import sessions as internals
from sqla_queue.jobs import buffer
from sqla_queue.schema.columns import JobColumns, Key, QueueColumns, per_model

Kind = Literal["update", "insert", "delete"]

_WITHOUT_SQL = PassiveFlag.PASSIVE_NO_INITIALIZE | PassiveFlag.INCLUDE_PENDING_MUTATIONS


class NeedsFlush(Exception):
    """Only the session's own flush would do this right."""


@dataclass(slots=True, eq=False)
class Write:
    kind: Kind
    state: InstanceState[Any]
    model: Model
    key: Key = ()
    values: dict[str, Any] = field(default_factory=dict)
    """By attribute, with the defaults that Python computes."""
    parameters: dict[str, Any] = field(default_factory=dict)
    """`values`, with those of custom types converted."""
    seen: dict[str, Any] = field(default_factory=dict)
    """What the row must still hold."""
    generated: dict[str, Any] = field(default_factory=dict)
    """What the database has filled in."""
    is_converted: bool = False


@dataclass(slots=True, eq=False)
class Changes:
    writes: list[Write]
    enqueued: Sequence[buffer.Entry]
    variables: Context
    """The job's context variables."""

    @property
    def needs_its_thread(self) -> bool:
        """Does writing them convert values, by code that may depend on thread-local state?"""
        return any(write.is_converted for write in self.writes)

    def keep_defaults(self) -> None:
        """Put the computed defaults on the objects, so that a flush doesn't compute them again."""
        for write in self.writes:
            for key in _python_defaults(write.model, write.kind).keys() & write.values.keys():
                if write.state.dict.get(key) is not write.values[key]:
                    setattr(write.state.object, key, write.values[key])

    @property
    def commit_has_events(self) -> bool:
        """Would `commit()` do more to these objects than expire them unseen?"""
        return any(
            each.kind == "delete" or each.state.manager.dispatch.expire for each in self.writes
        )

    def mark_flushed(self, session: Session, *, leaves_updates: bool = False) -> None:
        """Leave the session as its own flush would have."""
        writes = [each for each in self.writes if not (leaves_updates and each.kind == "update")]
        saved = [each for each in writes if each.kind != "delete"]
        for write in saved:
            write.state.dict.update(write.values, **write.model.converted(write.generated))
        buffer.discard(session)
        if writes:
            deleted = [each.state for each in writes if each.kind == "delete"]
            internals.mark_flushed(session, {each.state for each in saved}, deleted)
        for write in saved:
            is_update = write.kind == "update" and write.values
            if is_update and (unknown := _generated(write.model, "update") - write.values.keys()):
                session.expire(write.state.object, unknown)


def changes_of(
    session: Session,
    c: QueueColumns,
    rows: Sequence[RowArgument],
    dialect: Dialect,
) -> Changes:
    """Raises `NeedsFlush` if there is anything but plain writes."""
    enqueued = list(buffer.entries(session))
    if enqueued and not (
        c.as_jobs and _is_plain(c.as_jobs) and all(e.ready_for is c for e in enqueued)
    ):
        raise NeedsFlush
    writes = [_write(kind, instance_state(each), dialect) for kind, each in _unflushed(session)]
    handed = {row.state: row for row in rows}
    for write in writes:
        if write.state in handed:
            write.seen = handed[write.state].at_risk(is_deleted=write.kind == "delete")
    return Changes(writes, enqueued, copy_context())


def _unflushed(session: Session) -> Iterator[tuple[Kind, object]]:
    for instance in session.dirty:
        yield "update", instance
    for instance in session.new:
        yield "insert", instance
    for instance in session.deleted:
        yield "delete", instance


def _write(kind: Kind, state: InstanceState[Any], dialect: Dialect) -> Write:
    model = model_of(state.mapper)
    if state.expired or not _is_one_statement(model, kind) or _is_listened_to(model, kind):
        raise NeedsFlush
    write = Write(kind, state, model, state.identity or ())
    if kind == "delete":
        return write
    values = _inserted(state, model) if kind == "insert" else _updated(state, model)
    if kind == "insert" or values:
        _add_defaults(model, kind, values)
    for value in values.values():
        if isinstance(value, ClauseElement) or hasattr(value, "__clause_element__"):
            raise NeedsFlush
    write.values, write.parameters = values, dict(values)
    for key in model.custom.intersection(values):
        if convert := model.columns[key].type.dialect_impl(dialect).bind_processor(dialect):
            write.parameters[key], write.is_converted = convert(values[key]), True
    return write


def _updated(state: InstanceState[Any], model: Model) -> dict[str, Any]:
    attributes, foreign_keys = state.dict, _foreign_keys(state, model)
    values = {key: attributes.get(key) for key in changed_columns(state, model)} | foreign_keys
    # A claim's token changes only when an old copy of a queued row is merged, which a flush undoes.
    if foreign_keys or any(key in model.key or key.endswith("claim_token") for key in values):
        raise NeedsFlush
    return values


def _inserted(state: InstanceState[Any], model: Model) -> dict[str, Any]:
    attributes, values = state.dict | _foreign_keys(state, model), {}
    for key, column in model.columns.items():
        value = attributes.get(key)
        if column.type.should_evaluate_none:
            is_given = key in attributes
        else:  # None stands for the column's default, if it has one
            has_default = column.primary_key or column.default or column.server_default
            is_given = value is not None or not has_default
        if is_given:
            values[key] = value
    return values


def _foreign_keys(state: InstanceState[Any], model: Model) -> dict[str, Any]:
    """The columns that a flush would fill in from many-to-one relationships."""
    values = {}
    for key in state.committed_state.keys() - model.columns.keys():
        relationship = model.mapper.relationships.get(key)
        if relationship is None or relationship.post_update:
            raise NeedsFlush
        history = state.get_history(key, _WITHOUT_SQL)
        if relationship.direction is not MANYTOONE:
            if not _only_gains_new_children(state, relationship, history):
                raise NeedsFlush
        elif history.has_changes():
            parent = history.added[0] if history.added else None
            if parent is None or not instance_state(parent).persistent:
                raise NeedsFlush
            for remote, local in relationship.synchronize_pairs:
                name = relationship.mapper.get_property_by_column(remote).key
                if name not in vars(parent) or local not in model.attribute_of:
                    raise NeedsFlush
                values[model.attribute_of[local]] = vars(parent).get(name)
    return values


def _only_gains_new_children(
    parent: InstanceState[Any], relationship: RelationshipProperty[Any], history: History
) -> bool:
    """If so, the parent needs no write: each child's INSERT has the foreign key."""
    other_side = relationship.back_populates
    if history.deleted or not relationship.uselist or not isinstance(other_side, str):
        return False
    return all(
        instance_state(child).pending and vars(child).get(other_side) is parent.object
        for child in history.added
    )


def _add_defaults(model: Model, kind: Kind, values: dict[str, Any]) -> None:
    """Defaults are computed in the job's own thread, as they may read its context variables."""
    for key, default in _python_defaults(model, kind).items():
        if key not in values:
            values[key] = default.arg if default.is_scalar else default.arg(_NoStatement())


class _NoStatement:
    """Passed to a callable column default in place of SQLAlchemy's execution context.

    Few defaults use that argument. One that does raises `NeedsFlush`, so the session flushes.
    """

    def __getattr__(self, name: str) -> Any:
        raise NeedsFlush


def _default(column: Column[Any], kind: Kind) -> Any:
    return column.default if kind == "insert" else column.onupdate


@lru_cache(maxsize=1024)
def _python_defaults(model: Model, kind: Kind) -> dict[str, Any]:
    defaults = {key: _default(column, kind) for key, column in model.columns.items()}
    return {
        key: each for key, each in defaults.items() if each and (each.is_scalar or each.is_callable)
    }


@lru_cache(maxsize=1024)
def _generated(model: Model, kind: Kind) -> frozenset[str]:
    """The attributes whose values only the database knows after such a write."""
    return frozenset(
        key
        for key, column in model.columns.items()
        if _default(column, kind)
        or (column.server_default if kind == "insert" else column.server_onupdate)
    )


@lru_cache(maxsize=1024)
def _is_one_statement(model: Model, kind: Kind) -> bool:
    mapper = model.mapper
    if model.table is None or mapper.version_id_col is not None:
        return False
    if len(model.columns) != len(model.table.columns):
        return False
    if kind == "delete":
        return all(
            each.direction is MANYTOONE and not each.post_update for each in mapper.relationships
        )
    if kind == "update" and mapper.eager_defaults is True:
        return not _generated(model, kind) - _python_defaults(model, kind).keys()
    return True


def _is_listened_to(model: Model, kind: Kind) -> bool:
    """Does the model have listeners that get the connection, or run in the middle of a flush?"""
    mapper, events = model.mapper, (f"before_{kind}", f"after_{kind}")
    of_instances = mapper.class_manager.dispatch
    return has_listeners(mapper.dispatch, events) or has_listeners(of_instances, ["refresh_flush"])


@per_model
def _is_plain(c: JobColumns) -> bool:
    """Does inserting a job run none of the application's code?"""
    has_custom_types = any(is_custom(column.type) for column in c.table.columns)
    return not (has_custom_types or c.computes_defaults(beside=()))
