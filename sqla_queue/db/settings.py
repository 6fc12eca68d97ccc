"""Changing the server's settings for one connection or one transaction."""

from collections.abc import Mapping
from functools import cache

from sqlalchemy import Connection, Text, bindparam, false, func, select, true

from sqla_queue.db.expressions import AnySelect, constant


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
