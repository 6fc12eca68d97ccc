"""The claim API's first half: leasing rows from a session, with or without a worker."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache, partial
from typing import Any, TypedDict, TypeVar, Unpack
from weakref import WeakKeyDictionary

from sqlalchemy import (
    CTE,
    Boolean,
    Connection,
    Integer,
    Pool,
    Update,
    bindparam,
    false,
    null,
    or_,
    select,
    true,
)
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Mapper, Session, aliased
from sqlalchemy.orm.attributes import instance_state
from sqlalchemy.sql.base import ExecutableOption
from tenacity import Retrying, retry_if_exception, stop_after_attempt

from sqla_queue import options as check
from sqla_queue.claims import held
from sqla_queue.claims.resuming import Resumption, heads_at_marks
from sqla_queue.db.arrays import unnest
from sqla_queue.db.citus import is_citus, refuse_layout, with_own_cte
from sqla_queue.db.citus_commits import wait_for_nodes
from sqla_queue.db.citus_recovery import must_wait
from sqla_queue.db.conditions import Filter, as_condition, split
from sqla_queue.db.expressions import AnyRow, AnySelect, Condition, constant
from sqla_queue.db.keys import is_not_among, key_parameters, key_types, same_row
from sqla_queue.db.savepoints import savepoint
from sqla_queue.db.sessions import connection_for, routed_as_write
from sqla_queue.db.settings import CLAIM_PLANS, FRESH_PLANS, RESTORED, Steering, steered
from sqla_queue.db.sqlstate import INTERNAL_ERROR, NOT_SUPPORTED, is_conflict, sqlstate
from sqla_queue.db.transactions import is_autocommit
from sqla_queue.durations import Duration
from sqla_queue.errors import ArgumentError
from sqla_queue.internals.expressions import print_as_postgresql
from sqla_queue.jobs import adoption, expiry, history_period, reclaiming
from sqla_queue.jobs.claim import lease, lease_parameters, pick_given, pick_in_order, process_name
from sqla_queue.jobs.leases import is_expired
from sqla_queue.jobs.refusals import RefusedRows
from sqla_queue.jobs.refused_claims import RefusedClaims, claims_of, passed_over
from sqla_queue.jobs.signals import has_signals, release_waiting
from sqla_queue.schema import JobMixin, QueueColumns, QueueMixin, columns_of
from sqla_queue.schema.columns import per_model

M = TypeVar("M", bound=JobMixin | QueueMixin)
Loaders = Sequence[ExecutableOption]

DEFAULT_LEASE = 60
_CITUS_CONDITIONS = (
    "On Citus, where= cannot read a table that is distributed by a column. "
    "Select the keys first, and pass them to in_()"
)
_REFRESHING = {"populate_existing": True, "autoflush": False}
_AFTER_CONFLICTS = Retrying(
    retry=retry_if_exception(is_conflict), stop=stop_after_attempt(50), reraise=True
)


class ClaimOptions(TypedDict, total=False):
    limit: int
    """The most rows to claim. One by default."""
    lease: Duration
    where: Condition | None
    options: Loaders
    """Loader options, such as `selectinload(Email.user)`."""
    claimed_by: str
    max_attempts: int
    """For rows that were enqueued without a cap of their own."""


def claim_statement(model: type[M], /, **options: Unpack[ClaimOptions]) -> Update:
    """The statement that claims due rows of `model` and returns them, in no particular order.

    Unlike `claim()`, it doesn't first take back expired leases or release waiting jobs.
    """
    c, parameters, where = columns_of(model), _parameters(options), options.get("where")
    conditions = [] if where is None else [as_condition(where)]
    owner = _owner(c)
    joins = (each.inherit_condition for each in owner.iterate_to_root())
    statement = (
        _lease(c, _limit(options), conditions, parameters, owner)
        .where(*(join for join in joins if join is not None))
        .returning(owner)
        .options(*_loaders(options))
        .execution_options(synchronize_session=False, populate_existing=True)
        .execution_options(**{held.LEASE: _seconds(options)})
    )
    print_as_postgresql(statement)
    return statement


def claim_rows(session: Session, model: type[M], options: ClaimOptions) -> list[M]:
    attempt = partial(_claim, session, columns_of(model), options)
    if session.in_transaction():
        return attempt()

    def attempt_alone() -> list[M]:
        try:
            return attempt()
        except DBAPIError:
            session.rollback()
            raise

    # Above READ COMMITTED, concurrent claims fail with serialization errors. This transaction holds
    # nothing but the claim, so it can safely start again.
    try:
        return attempt_alone()
    except DBAPIError as error:
        if not is_conflict(error):
            raise
    return _AFTER_CONFLICTS.copy()(attempt_alone)


def _claim(session: Session, c: QueueColumns, options: ClaimOptions) -> list[Any]:
    parameters, loaders = _parameters(options), _loaders(options)
    # The flush comes first, because `where` may name an instance that has no key yet.
    session.flush()
    where, limit = split(options.get("where")), _limit(options)
    connection, earlier = connection_for(session, c), held.claimed_instances(session, c)
    if c.as_jobs:
        history_period.record_now_and_then(connection, c.as_jobs)
    if must_wait(connection, c, recovers=False):
        return []
    loads = not (loaders or earlier) and _loads_from_returning(c)
    try:
        claimed = _Claim(session, c, connection, where, limit, parameters).rows(loads=loads)
    except DBAPIError as error:
        if sqlstate(error) in (NOT_SUPPORTED, INTERNAL_ERROR):  # how Citus refuses a plan
            refuse_layout(connection, c)
            if where.conditions and is_citus(connection):
                error.add_note(_CITUS_CONDITIONS)
        raise

    if claimed:
        wait_for_nodes(connection)
    claimed_in, seconds = held.transaction_end(session), _seconds(options)
    if loads or not claimed:
        rows = [row[-1] for row in claimed]
    else:
        keys = [tuple(key) for _, _, _, *key in claimed]
        # The session may still have an instance from an earlier claim of the same row. Reusing it
        # would let that claim finish the row under the new token, so it is expunged.
        for stale in filter(None, map(earlier.get, keys)):
            held.keep_readable(stale)
            session.expunge(stale.object)
        rows = _load(session, c, keys, loaders)
    for instance, row in zip(rows, claimed, strict=True):
        held.remember(instance_state(instance), row[1], row[2], seconds, claimed_in)
    return rows


class _Claim:
    """One call of `claim()`. A row that the database refuses must not abort the transaction."""

    def __init__(
        self,
        session: Session,
        c: QueueColumns,
        connection: Connection,
        where: Filter,
        limit: int,
        parameters: dict[str, Any],
    ) -> None:
        self._session = session
        self._columns = c
        self._connection = connection
        self._where = where
        self._limit = limit
        self._parameters = parameters
        by_pool, pool = _memories(c), connection.engine.pool
        # Tenants share a pool, and their rows have the same keys.
        by_schema, schema = by_pool.setdefault(pool, {}), connection.schema_for_object(c.table)
        if schema not in by_schema:
            by_schema[schema] = RefusedRows(c), Resumption(c)
        self._refused, self._resumption = by_schema[schema]

    def rows(self, *, loads: bool) -> Sequence[AnyRow]:
        c = self._columns
        claims = RefusedClaims(
            c, self._refused.claim, self._block, partial(_lease_given, c), self._parameters
        )
        return claims.despite(partial(self._claim, loads), self._picked)

    def _claim(self, loads: bool) -> Sequence[AnyRow]:
        c, connection, passes_over = self._columns, self._connection, bool(self._refused.claim)
        with self._undoable() as steering:
            shape = (c, self._limit, self._where, loads, passes_over, steering.may_restore)
            if marks := self._resumption.parameters(connection):
                rows = self._execute(_statement(*shape, True), passes_over, caught_up=True, **marks)
                if rows:
                    steering.is_restored = True
                    return rows
            statement, started = _statement(*shape, False), time.monotonic()
            rows = self._execute(statement, passes_over, caught_up=False)
            self._resumption.took(time.monotonic() - started)
            if not rows:  # the statement has found overdue work
                _catch_up(connection, c, self._refused)
                rows = self._execute(statement, passes_over, caught_up=True)
            steering.is_restored = bool(rows)
        return rows if rows and rows[0][1] is not None else ()

    def _picked(self) -> Sequence[AnyRow]:
        c = self._columns
        conditions = [*self._where.conditions, is_not_among(c, "passed_over")]
        with self._undoable():
            _catch_up(self._connection, c, self._refused)  # the failed claim has undone its own
            return self._execute(claims_of(c, pick_in_order(c, conditions, self._limit)), True)

    def _execute(self, statement: AnySelect, passes_over: bool, **more: Any) -> Sequence[AnyRow]:
        c, given = self._columns, self._parameters | self._where.parameters | more
        if passes_over:
            given |= passed_over(c, self._refused.claim)
        with routed_as_write(self._session, c):
            arguments = {"mapper": c.mapper}
            return self._session.execute(statement, given, bind_arguments=arguments).all()

    @contextmanager
    def _undoable(self) -> Iterator[Steering]:
        connection = self._connection
        plans = FRESH_PLANS if self._where.conditions else CLAIM_PLANS
        # Under autocommit, the steered block is a transaction of its own.
        undoing = nullcontext() if is_autocommit(connection) else savepoint(connection)
        with undoing, steered(connection, plans) as steering:
            yield steering

    @contextmanager
    def _block(self) -> Iterator[Connection]:
        with self._undoable():
            yield self._connection


@per_model
def _memories(
    _: QueueColumns,
) -> WeakKeyDictionary[Pool, dict[str | None, tuple[RefusedRows, Resumption]]]:
    """What this process passes over and where it resumes, in each database that has the table."""
    return WeakKeyDictionary()


def _load(session: Session, c: QueueColumns, keys: Sequence[Any], loaders: Loaders) -> list[Any]:
    """Load claimed rows with a second query, in which joins and all loader options work."""
    statement = _by_keys(c).options(*loaders) if loaders else _by_keys(c)
    with routed_as_write(session, c):
        rows = list(session.scalars(statement, key_parameters("rows", c, keys)).unique(id))
    if len(rows) < len(keys):
        raise ArgumentError(
            f"The loader options hid {len(keys) - len(rows)} of the claimed rows, as an inner join "
            "or a criterion does. Roll back, and put that condition in where="
        )
    return rows


def _parameters(options: ClaimOptions) -> dict[str, Any]:
    check.known(options, ClaimOptions, "claim")
    seconds = _seconds(options)
    name = check.name(options.get("claimed_by") or process_name(), "claimed_by")
    given = options.get("max_attempts")
    cap = None if given is None else check.count(given, "max_attempts")
    return lease_parameters(seconds, name) | {"attempt_cap": cap}


def _seconds(options: ClaimOptions) -> float:
    return check.seconds(options.get("lease", DEFAULT_LEASE), "lease", positive=True)


def _limit(options: ClaimOptions) -> int:
    return check.count(options.get("limit", 1), "limit")


def _loaders(options: ClaimOptions) -> Loaders:
    given = options.get("options") or ()
    loaders = [given] if isinstance(given, ExecutableOption) else list(given)
    if not all(isinstance(each, ExecutableOption) for each in loaders):
        raise ArgumentError("options= takes loader options, such as [selectinload(Email.user)]")
    return loaders


def _owner(c: QueueColumns) -> Mapper[Any]:
    """The topmost class on the queue's table."""
    lineage: list[Mapper[Any]] = [m for m in c.mapper.iterate_to_root() if m.local_table is c.table]
    return lineage[-1]


def _loads_from_returning(c: QueueColumns) -> bool:
    """Whether instances can be built from the claim's own RETURNING, without a second query."""
    mapper = c.mapper
    is_alone = mapper.inherits is None and mapper.polymorphic_on is None
    # A subquery load would run the claim a second time, and a join could drop or repeat rows.
    joins = (each.lazy in ("subquery", "joined", False) for each in mapper.relationships)
    return is_alone and mapper.persist_selectable is c.table and not any(joins)


def _lease(
    c: QueueColumns,
    limit: int,
    where: Sequence[Condition],
    parameters: dict[str, Any],
    model: Any = None,
    heads: CTE | None = None,
) -> Update:
    cap = bindparam("attempt_cap", parameters.get("attempt_cap"), Integer)
    picked = pick_in_order(c, where, limit, heads)
    # No worker will run these rows apart after a crash, so a lapsed lease always counts for them.
    statement = lease(c, picked, cap, isolated=True, parameters=parameters, model=model)
    return with_own_cte(statement, picked)


@per_model
def _lease_given(c: QueueColumns) -> Update:
    return lease(c, pick_given(c), bindparam("attempt_cap", type_=Integer), isolated=True)


@lru_cache(maxsize=256)
def _statement(
    c: QueueColumns,
    limit: int,
    where: Filter,
    loads: bool,
    passes_over: bool,
    is_plain: bool,
    resumes: bool,
) -> AnySelect:
    """The claim. It selects `RESTORED`, the token, the attempt, and the instance or else its key.

    Expired leases and signals must be dealt with first, but asking would cost every claim a round
    trip. So the statement checks for them itself, and returns no row if there are any, unless
    `caught_up`. If nothing is due it returns one row without a token, unless it `resumes`.

    On Citus it lacks that row, as an UPDATE that joins by address can share no CTE with the query.
    """
    is_ready = or_(bindparam("caught_up", type_=Boolean), ~or_(*_overdue_work(c)))
    ready = select(true().label("is_ready")).where(is_ready).cte("_ready", nesting=not is_plain)
    conditions = [*where.conditions, *([is_not_among(c, "passed_over")] if passes_over else ())]
    lease = _lease(c, limit, conditions, {}, heads=heads_at_marks(c) if resumes else None)
    lease = lease.where(select(ready).scalar_subquery())
    order = (c.priority, c.run_at, *c.keys)
    returned = c.table.columns if loads else (c.claim_token, c.attempts, *order)
    claimed = lease.returning(*returned).cte("_claimed")
    token, attempt, priority, run_at, *keys = (
        claimed.c[column.key] for column in (c.claim_token, c.attempts, *order)
    )
    instances = aliased(c.mapper, claimed) if loads else None
    query = (
        select(RESTORED if is_plain else null(), token, attempt)
        .add_columns(*(keys if instances is None else [instances]))
        .order_by(priority.desc(), run_at, *keys)
        .execution_options(**_REFRESHING)
    )
    rows = claimed if instances is None else instances
    return query.join_from(ready, rows, true(), isouter=not resumes) if is_plain else query


@per_model
def _by_keys(c: QueueColumns) -> AnySelect:
    rows = unnest("rows", key_types(c))
    wanted = select(c.mapper).where(same_row(c, rows)).order_by(rows.c.position)
    return wanted.execution_options(**_REFRESHING)


def _overdue_work(c: QueueColumns) -> tuple[Condition, ...]:
    """That a lease has run out, a signal waits, a row is to be adopted, and a job has expired."""
    has_expired = select(constant(1)).where(is_expired(c)).correlate(None).exists()
    is_late = expiry.has_overdue(c.as_jobs).correlate(None).exists() if c.as_jobs else false()
    return has_expired, has_signals(c), adoption.has_unadopted(c), is_late


@per_model
def _is_behind(c: QueueColumns) -> AnySelect:
    return select(*_overdue_work(c))


def _catch_up(connection: Connection, c: QueueColumns, refused: RefusedRows) -> None:
    """Reclaim expired leases and release waiting jobs, since there may be no worker to do it."""
    has_expired, is_signalled, has_unadopted, is_late = connection.execute(_is_behind(c)).one()
    if is_late:
        expiry.cancel_late(connection, c, {})
    if has_expired:
        block = partial(savepoint, connection)
        reclaiming.take_back(
            block, c, refused.reclaim, reclaiming.expired(block, c, refused.reclaim)
        )
    if has_unadopted:
        adoption.adopt(connection, c)
    if c.as_jobs and (is_signalled or has_expired or has_unadopted or is_late):
        release_waiting(connection, c.as_jobs, refused)
