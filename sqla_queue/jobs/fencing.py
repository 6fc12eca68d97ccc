"""Fencing: each claim writes a random token to its row, and every later write names that token.

So a worker whose job was taken back changes nothing, however long it goes on.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from sqlalchemy import (
    BigInteger,
    and_,
    bindparam,
    select,
)
from sqlalchemy.sql.selectable import FromClause, TableValuedAlias
from sqlalchemy.types import TypeEngine

from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import AnySelect, Condition, has_status
from sqla_queue.db.keys import key_parameters, key_types, same_row
from sqla_queue.schema.columns import Key, QueueColumns, per_model


def held_claims(c: QueueColumns, **more: TypeEngine[Any]) -> TableValuedAlias:
    """The claims that a statement acts on: a key and a token each."""
    return unnest("claims", {**key_types(c), "token": BigInteger(), **more})


def fenced(c: QueueColumns, held: FromClause) -> Condition:
    """Matches only rows that still carry their claim's token."""
    return and_(same_row(c, held), c.claim_token.is_not_distinct_from(held.c.token))


class Claim(Protocol):
    @property
    def key(self) -> Key: ...
    @property
    def token(self) -> int: ...


class HeldClaim(NamedTuple):
    key: Key
    token: int


def claim_parameters(c: QueueColumns, claims: Sequence[Claim]) -> dict[str, Any]:
    parameters = key_parameters("claims", c, [claim.key for claim in claims])
    parameters["claims_token"] = [claim.token for claim in claims]
    return parameters


@per_model
def holding(c: QueueColumns) -> AnySelect:
    """The position of each claim that holds, and whether its job was asked to cancel."""
    return claims_that_hold(c, held_claims(c))


def claims_that_hold(c: QueueColumns, held: FromClause) -> AnySelect:
    return select(held.c.position, c.cancel_requested).where(fenced(c, held))


@per_model
def claimed_with(c: QueueColumns) -> AnySelect:
    token = bindparam("token", type_=c.claim_token.type)
    return select(*c.keys).where(has_status(c, "processing"), c.claim_token == token)


@per_model
def lock(c: QueueColumns, *, skip_locked: bool) -> AnySelect:
    """Lock the rows whose claims hold, and return their positions."""
    held = held_claims(c)
    return (
        select(held.c.position)
        .where(fenced(c, held))
        .with_for_update(of=c.table, skip_locked=skip_locked)
    )


@per_model
def pin(c: QueueColumns) -> AnySelect:
    """`holding`, with a lock that keeps the rows from being reclaimed but lets a cancel through."""
    return holding(c).with_for_update(of=c.table, read=True, key_share=True)
