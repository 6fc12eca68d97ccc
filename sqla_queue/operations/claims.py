"""The claim API's first half: leasing rows from a session, with or without a worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, TypeVar, Unpack

from sqlalchemy import (
    Connection,
    Double,
    Integer,
    Text,
    Update,
    bindparam,
    event,
    exists,
    false,
    select,
)
from sqlalchemy.orm import InstanceState, QueryContext, Session
from sqlalchemy.orm.attributes import instance_state
from sqlalchemy.sql.base import ExecutableOption

from sqla_queue import options as check
from sqla_queue.durations import Duration
from sqla_queue.errors import ArgumentError
from sqla_queue.identity import process_name
from sqla_queue.operations import outcomes
from sqla_queue.operations.admission import admit
from sqla_queue.operations.planner import index_plans
from sqla_queue.operations.sessions import connection_for
from sqla_queue.schema import JobColumns, JobMixin, QueueColumns, QueueMixin, columns_of
from sqla_queue.schema.columns import Key, per_model
from sqla_queue.sql import claim as claim_sql
from sqla_queue.sql.elements import (
    NOW,
    Condition,
    has_status,
    key_parameters,
    key_types,
    same_row,
    unnest,
)
from sqla_queue.sql.typing import AnySelect

M = TypeVar("M", bound=JobMixin | QueueMixin)

DEFAULT_LEASE = 60
LEASE = "sqla_queue.lease"
"""Key in an instance's `InstanceState.info`, and in a claim statement's execution options."""


class ClaimOptions(TypedDict, total=False):
    limit: int
    """The most rows to claim. One by default."""
    lease: Duration
    where: Condition | None
    claimed_by: str
    max_attempts: int
    """For rows that were enqueued without a cap of their own."""


@dataclass(slots=True)
class Lease:
    """A claim, remembered beside its instance. Read back from the row, it might be another's."""

    key: Key
    token: int
    attempt: int
    seconds: float
    has_ended: bool = False


def claim_statement(model: type[M], **options: Unpack[ClaimOptions]) -> Update:
    """The statement that claims due rows of `model` and returns them.

    Unlike `claim()`, it doesn't first take back expired leases or release waiting jobs.
    """
    c, parameters = columns_of(model), _parameters(options)
    owner = next(m for m in reversed([*c.mapper.iterate_to_root()]) if m.local_table is c.table)
    return (
        _lease(c, options, parameters, owner)
        .returning(owner)
        .execution_options(synchronize_session=False, populate_existing=True)
        .execution_options(**{LEASE: parameters["lease_seconds"]})
    )


def claim(
    session: Session,
    model: type[M],
    options: Sequence[ExecutableOption] = (),
    **claim_options: Unpack[ClaimOptions],
) -> list[M]:
    c, parameters = columns_of(model), _parameters(claim_options)
    if claim_options.get("where") is None:
        statement = _unfiltered(c, check.count(claim_options.get("limit", 1), "limit"))
    else:
        statement = _lease(c, claim_options, parameters).returning(*_leased(c))
    if session.autoflush:
        session.flush()
    connection = connection_for(session, c)
    with index_plans(connection):
        _catch_up(connection, c)
        claimed = connection.execute(statement, parameters).all()
    if not claimed:
        return []
    leases = {
        tuple(key): Lease(tuple(key), token, attempt, parameters["lease_seconds"])
        for token, attempt, *key in claimed
    }
    # Loaded apart from the claim, so that joins, inheritance and every loader option work.
    rows: list[M] = reload(session, c, list(leases), options)
    for state in map(instance_state, rows):
        state.info[LEASE] = leases[state.identity or ()]
    return rows


def reload(
    session: Session, c: QueueColumns, keys: Sequence[Key], options: Sequence[ExecutableOption] = ()
) -> list[Any]:
    loaded = session.scalars(
        _load(c).options(*options) if options else _load(c),
        key_parameters("rows", c, keys),
        execution_options={"populate_existing": True},
        # Not wherever the session would send a SELECT, which may be a replica.
        bind_arguments={"bind": session.get_bind(c.mapper)},
    )
    return list(loaded.unique(id))


def lease_of(row: object) -> Lease:
    columns_of(type(row))
    lease = instance_state(row).info.get(LEASE)
    if not isinstance(lease, Lease):
        raise ArgumentError(
            f"This {type(row).__name__} did not come from claim(). Pass the instance that claim() "
            "returned, which any session accepts. A worker finishes its handlers' rows by itself"
        )
    return lease


def _parameters(options: ClaimOptions) -> dict[str, Any]:
    check.known(options, ClaimOptions, "claim")
    max_attempts = options.get("max_attempts")
    return {
        "lease_seconds": check.seconds(options.get("lease", DEFAULT_LEASE), "lease", positive=True),
        "worker_name": check.name(options.get("claimed_by") or process_name(), "claimed_by"),
        "attempt_cap": None if max_attempts is None else check.count(max_attempts, "max_attempts"),
    }


def _lease(
    c: QueueColumns, options: ClaimOptions, parameters: dict[str, Any], model: Any = None
) -> Update:
    where = options.get("where")
    limit = check.count(options.get("limit", 1), "limit")
    values = claim_sql.lease_values(
        c,
        seconds=bindparam("lease_seconds", parameters.get("lease_seconds"), Double),
        claimed_by=bindparam("worker_name", parameters.get("worker_name"), Text),
        max_attempts=bindparam("attempt_cap", parameters.get("attempt_cap"), Integer),
        isolated=True,
    )
    picked = claim_sql.pick_in_order(c, [] if where is None else [where], limit)
    return claim_sql.lease(c, picked, values, model)


def _leased(c: QueueColumns) -> tuple[Any, ...]:
    return (c.claim_token, c.attempts, *c.keys)


@per_model
def _unfiltered(c: QueueColumns, limit: int) -> Update:
    return _lease(c, {"limit": limit}, {}).returning(*_leased(c))


@per_model
def _load(c: QueueColumns) -> AnySelect:
    claimed = select(c.mapper).where(same_row(c, unnest("rows", key_types(c))))
    return claimed.order_by(c.priority.desc(), c.run_at, *c.keys)


@per_model
def _is_behind(c: QueueColumns) -> AnySelect:
    expired = exists().where(has_status(c, "processing"), c.lease_expires_at < NOW)
    return select(expired, exists(select(c.signals)) if isinstance(c, JobColumns) else false())


def _catch_up(connection: Connection, c: QueueColumns) -> None:
    """Do what a worker would have done by now."""
    has_expired, has_signals = connection.execute(_is_behind(c)).one()
    if has_expired:
        outcomes.reclaim(connection, c)
    if has_signals and isinstance(c, JobColumns):
        admit(connection, c)


def _remember_lease(state: InstanceState[Any], context: QueryContext | None, *_: object) -> None:
    """Notes the claims of a `claim_statement()` that the application executes itself."""
    seconds = getattr(context, "execution_options", {}).get(LEASE)
    # Rows that eager loaders bring along are not claimed.
    if seconds is not None and context is not None and context.query.is_dml:
        c, values = columns_of(state.class_), state.dict
        token, attempt = values.get(c.claim_token.name), values.get(c.attempts.name)
        if token is not None and attempt is not None:
            state.info[LEASE] = Lease(state.identity or (), token, attempt, seconds)


for _mixin in (JobMixin, QueueMixin):
    for _event in ("load", "refresh"):
        event.listen(_mixin, _event, _remember_lease, propagate=True, raw=True)
