"""Fencing: each claim writes a random token to its row, and every later write names that token.

A worker may stall until its job is given to another. The row then has a new token, so whatever the
first worker still writes matches no row.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from sqlalchemy import BigInteger, and_, bindparam, select
from sqlalchemy.sql.selectable import FromClause, TableValuedAlias
from sqlalchemy.types import TypeEngine

from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import AnySelect, Condition, has_status
from sqla_queue.db.keys import key_parameters, key_types, same_row
from sqla_queue.schema.columns import Key, QueueColumns, per_model


class Claim(Protocol):
    @property
    def key(self) -> Key: ...
    @property
    def token(self) -> int: ...


class HeldClaim(NamedTuple):
    key: Key
    token: int


def held_claims(c: QueueColumns, **more: TypeEngine[Any]) -> TableValuedAlias:
    """The claims that a statement acts on, as a table of keys, tokens and `more` columns."""
    return unnest("claims", {**key_types(c), "token": BigInteger(), **more})


def claim_parameters(
    c: QueueColumns, claims: Sequence[Claim], **more: Sequence[Any]
) -> dict[str, Any]:
    """The parameters of `held_claims()`. Each of `more` has one value for each claim."""
    parameters = key_parameters("claims", c, [claim.key for claim in claims])
    parameters["claims_token"] = [claim.token for claim in claims]
    for name, values in more.items():
        parameters[f"claims_{name}"] = values
    return parameters


def fenced(c: QueueColumns, held: FromClause) -> Condition:
    """Matches only rows that still carry their claim's token."""
    return and_(same_row(c, held), c.claim_token.is_not_distinct_from(held.c.token))


@per_model
def holding(c: QueueColumns) -> AnySelect:
    """Select the position of each claim that is still valid, and its job's `cancel_requested`."""
    return claims_that_hold(c, held_claims(c))


def claims_that_hold(c: QueueColumns, held: FromClause) -> AnySelect:
    return select(held.c.position, c.cancel_requested).where(fenced(c, held))


@per_model
def claimed_with(c: QueueColumns) -> AnySelect:
    """Select the keys of the running rows that carry the parameter `token`."""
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
