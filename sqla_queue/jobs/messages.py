"""Messages: `send()` leaves one for a job, and the job's `wait_for()` takes it.

The sender only inserts rows, so a transaction that it leaves open holds up nobody. Taking a message
deletes it, in the transaction that stores it as the result of the wait.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import (
    JSON,
    Connection,
    Text,
    bindparam,
    cast,
    delete,
    func,
    insert,
    literal,
    select,
)
from sqlalchemy import inspect as inspect_mapped
from sqlalchemy.orm import InstanceState, Session

from sqla_queue import options as check
from sqla_queue.codec import jsonb
from sqla_queue.db.chains import Chain, FollowUp
from sqla_queue.db.expressions import AnySelect, Condition, constant
from sqla_queue.db.sessions import connection_for
from sqla_queue.errors import ArgumentError
from sqla_queue.jobs import notify
from sqla_queue.schema.columns import JobColumns, per_model


class Message(NamedTuple):
    id: int
    payload: str


def send(
    session: Session,
    c: JobColumns,
    name: str,
    message: object,
    where: Sequence[Condition],
    max_size: int,
) -> int:
    name = check.name(name, "A message's name")
    try:
        payload = jsonb.encode(_key_if_mapped(session, message), max_size).decode()
    except jsonb.Unstorable as error:
        raise ArgumentError(f"The message {name!r} {error}") from None
    copies = select(c.id, literal(name, Text), cast(literal(payload, Text), JSON)).where(*where)
    sent = (
        insert(c.messages)
        .from_select(["job_id", "name", "payload"], copies)
        .returning(c.messages.c.job_id)
        .cte("_sent")
    )
    signalled = FollowUp("_signalled", insert(c.signals), ["sleeper_id"], select(sent.c.job_id))
    statement = Chain(select(func.count()).select_from(sent), signalled)
    count: int = statement.execute(connection_for(session, c))[0][0]
    if count:
        notify.announce(session, c)
    return count


def _key_if_mapped(session: Session, message: object) -> object:
    """A row travels as its key, as it does among a task's arguments."""
    state = inspect_mapped(message, raiseerr=False)
    if not isinstance(state, InstanceState):
        return message
    if state.identity is None:
        session.flush()
    if state.identity is None:
        raise jsonb.Unstorable("is not in this session: call session.add() on it first")
    return state.identity[0] if len(state.identity) == 1 else state.identity


def first(
    connection: Connection, c: JobColumns, job_id: Any, name: str, occurrence: int
) -> Message | None:
    """The oldest message of this name, unless it was sent after this wait had timed out."""
    parameters = {"job_id": job_id, "name": name, "occurrence": occurrence}
    row = connection.execute(_first(c), parameters).first()
    return Message(row.id, row.payload) if row and not row.is_late else None


@per_model
def _first(c: JobColumns) -> AnySelect:
    message, step = c.messages.c, c.steps.c
    job_id, name = bindparam("job_id", type_=c.id.type), bindparam("name", type_=Text)
    timeout = select(step.wake_at).where(
        step.job_id == job_id, step.name == name, step.occurrence == bindparam("occurrence")
    )
    is_late = message.sent_at > timeout.scalar_subquery()
    return (
        select(message.id, cast(message.payload, Text).label("payload"), is_late.label("is_late"))
        .where(message.job_id == job_id, message.name == name)
        .order_by(message.id)
        .limit(constant(1))
    )


def take(connection: Connection, c: JobColumns, job_id: Any, name: str, message_id: int) -> None:
    message = c.messages.c
    is_it = (message.job_id == job_id, message.name == name, message.id == message_id)
    connection.execute(delete(c.messages).where(*is_it))
