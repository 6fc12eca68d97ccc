"""What a claimed instance remembers of its claim.

The token is kept in the instance's state, apart from its attributes. A refresh reloads those from
the row, which by then may carry the token of somebody else's claim.
"""

from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Update
from sqlalchemy.orm import InstanceState, QueryContext, Session, SessionTransaction
from sqlalchemy.orm.attributes import instance_state, set_committed_value

from sqla_queue.errors import ArgumentError
from sqla_queue.internals.expressions import executed_statement, loaded_values
from sqla_queue.schema import JobMixin, QueueColumns, QueueMixin, columns_of
from sqla_queue.schema.columns import Key

LEASE = "sqla_queue.lease"
"""Key in an instance's `InstanceState.info`, and in a claim statement's execution options."""

_TRANSACTION_END = "sqla_queue.transaction_end"


@dataclass(slots=True)
class TransactionEnd:
    """How a transaction ended. Its leases share this object, which is filled in at the end."""

    has_committed: bool = False
    is_undone: bool = False


@dataclass(slots=True, eq=False)
class Lease:
    key: Key
    token: int
    attempt: int
    seconds: float
    values: dict[str, Any] = field(default_factory=dict)
    """The instance's attributes as they were claimed."""
    claimed_in: TransactionEnd = field(default_factory=TransactionEnd)
    ended_in: TransactionEnd | None = None

    @property
    def has_ended(self) -> bool:
        return self.ended_in is not None and not self.ended_in.is_undone

    @property
    def is_open(self) -> bool:
        return not (self.has_ended or self.claimed_in.is_undone)


def transaction_end(session: Session) -> TransactionEnd:
    end: TransactionEnd = session.info.get(_TRANSACTION_END) or session.info.setdefault(
        _TRANSACTION_END, TransactionEnd()
    )
    return end


def remember(
    state: InstanceState[Any], token: int, attempt: int, seconds: float, claimed_in: TransactionEnd
) -> None:
    values = loaded_values(state)
    state.info[LEASE] = Lease(state.identity or (), token, attempt, seconds, values, claimed_in)


def lease_of(row: object) -> Lease:
    lease = instance_state(row).info.get(LEASE) if isinstance(row, JobMixin | QueueMixin) else None
    if not isinstance(lease, Lease):
        raise ArgumentError(
            f"This {type(row).__name__} did not come from claim(). Pass the instance that claim() "
            "returned, which any session accepts. A worker finishes its handlers' rows by itself"
        )
    return lease


def claimed_instances(session: Session, c: QueueColumns) -> dict[Key, InstanceState[Any]]:
    """The session's instances that were claimed and are not settled yet."""
    return {
        lease.key: state
        for state in session.identity_map.all_states()
        if (lease := state.info.get(LEASE))
        and lease.is_open
        and state.mapper.base_mapper is c.mapper.base_mapper
    }


def keep_readable(state: InstanceState[Any]) -> None:
    """Give an instance that leaves its session the columns that a commit has expired."""
    if state.expired_attributes:
        claimed, values = state.info[LEASE].values, state.dict
        for name in state.expired_attributes.intersection(claimed, state.mapper.columns.keys()):
            values.setdefault(name, claimed[name])


def remember_loaded(state: InstanceState[Any], context: QueryContext | None, *_: object) -> None:
    """Notes the claims of a `claim_statement()` that the application executes itself."""
    statement = executed_statement(context)
    if not (context and isinstance(statement, Update)):
        return
    if seconds := statement.get_execution_options().get(LEASE):
        c, values = columns_of(state.class_), state.dict
        token, attempt = values.get(c.claim_token.name), values.get(c.attempts.name)
        if token is not None and attempt is not None:
            remember(state, token, attempt, seconds, transaction_end(context.session))


def ignore_merged_claim(_: object, __: object, state: InstanceState[Any]) -> None:
    """Keep a flush from writing the claim columns of an outdated copy.

    After `merge()` of such a copy, its old claim would overwrite the one that the row has now.
    """
    c = columns_of(state.class_)
    if state.attrs[c.claim_token.name].history.deleted:
        for column in (*c.changing, c.started_at, c.claimed_by, c.cancel_requested):
            for current in state.attrs[column.name].history.deleted:
                set_committed_value(state.object, column.name, current)


def note_commit(session: Session) -> None:
    if _TRANSACTION_END in session.info and not session.in_nested_transaction():
        session.info[_TRANSACTION_END].has_committed = True


def note_transaction_end(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is None and (end := session.info.pop(_TRANSACTION_END, None)):
        end.is_undone = not end.has_committed
