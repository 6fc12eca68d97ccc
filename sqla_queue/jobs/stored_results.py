"""Keeping a parent's result for its children, which may run after history has dropped it.

A small result is copied to each row of the dependencies table. A large one is stored once, in the
registry, until maintenance finds that no child is left.
"""

from collections.abc import Collection

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    Executable,
    Text,
    any_,
    bindparam,
    case,
    cast,
    exists,
    func,
    select,
)
from sqlalchemy.dialects.postgresql import insert

from sqla_queue.db import locks, registry
from sqla_queue.db.arrays import array, unnest
from sqla_queue.db.expressions import AnySelect, Condition, constant
from sqla_queue.db.keys import looks_up
from sqla_queue.jobs import presence
from sqla_queue.schema.columns import JobColumns, per_model

BATCH = 200
_LARGEST_COPY = 500
_KIND = registry.Kind.RESULT


def is_large(result: ColumnElement[object]) -> Condition:
    return func.pg_column_size(result) > constant(_LARGEST_COPY)


def of_parent(c: JobColumns, parent: ColumnElement[int]) -> AnySelect:
    entry = c.registry.c
    stored = select(entry.data).where(entry.kind == constant(_KIND))
    return stored.where(entry.name == cast(parent, Text)).limit(constant(1))


def store(connection: Connection, c: JobColumns, parents: Collection[int]) -> None:
    """Store the results of parents that are done. The caller holds their locks."""
    if parents:
        connection.execute(_store(c), {"stored_id": sorted(parents)})


@per_model
def _store(c: JobColumns) -> Executable:
    parents, past = unnest("stored", {"id": BigInteger()}), c.history.c
    # A volatile time keeps Citus from sending the node the whole INSERT, which it would garble.
    now = func.clock_timestamp()
    results = select(constant(_KIND), cast(past.id, Text), past.result, now).where(
        looks_up(past.id, parents.c.id), ~_has_older_worker(c)
    )
    names = ["kind", "name", "data", "updated_at"]
    return insert(c.registry).from_select(names, results).on_conflict_do_nothing()


def _has_older_worker(c: JobColumns) -> Condition:
    """Whether a worker of the last release is alive, which reads only copied results.

    It is known by its report, which lacks a field that came with stored results.
    """
    entry = c.registry.c
    is_alive = presence.is_alive(c)
    is_older = ~entry.data.has_key(constant("refusals"))
    return exists().where(entry.kind == constant(registry.Kind.WORKER), is_alive, is_older)


def forget_unneeded(connection: Connection, c: JobColumns, after: str) -> str | None:
    """Delete a batch of results whose children have all left. Return where to go on, if at all."""
    names = connection.scalars(_lock_unneeded(c), {"after": after}).all()
    # A child may have been promised one of them before it was locked, so this checks again.
    is_named = c.registry.c.name == any_(array("names", Text(), {"names": names}))
    if names:
        connection.execute(registry.remove_unlocked(c, _KIND, is_named, _is_unneeded(c)))
    return names[-1] if names else None


@per_model
def _lock_unneeded(c: JobColumns) -> AnySelect:
    name = c.registry.c.name
    unneeded = registry.entries(c, _KIND).where(name > bindparam("after"), _is_unneeded(c))
    batch = unneeded.with_only_columns(name).limit(constant(BATCH)).subquery("_unneeded")
    return select(batch.c.name).where(locks.trying_on(c, batch.c.name))


def _is_unneeded(c: JobColumns) -> Condition:
    entry = c.registry.c
    # The cast must not meet the names of other kinds of entry.
    parent = cast(case((entry.kind == constant(_KIND), entry.name)), BigInteger)
    return ~exists().where(looks_up(c.dependencies.c.parent_id, parent))
