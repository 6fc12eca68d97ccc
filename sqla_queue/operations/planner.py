"""Planner settings for the queue's own statements.

A queue's table swings between empty and huge, so its statistics are usually wrong, and a prepared
statement keeps whatever plan suited the empty table. Every one of ours is written for an index.
"""

from collections.abc import Mapping
from functools import cache

from sqlalchemy import Connection, Text, bindparam, false, func, select, true

from sqla_queue.sql.elements import constant
from sqla_queue.sql.typing import AnySelect

INDEX_PLANS = {"enable_seqscan": "off", "enable_bitmapscan": "off", "jit": "off"}


def configure(
    connection: Connection, settings: Mapping[str, str], *, local: bool
) -> dict[str, str]:
    """Change settings, for the transaction if `local`, and return what they were."""
    row = connection.execute(_swap(tuple(settings), local), dict(settings)).one()
    return dict(zip(settings, row, strict=False))


@cache
def _swap(names: tuple[str, ...], local: bool) -> AnySelect:
    scope = true() if local else false()
    return select(
        *(func.current_setting(constant(name)) for name in names),
        *(func.set_config(constant(name), bindparam(name, type_=Text), scope) for name in names),
    )
