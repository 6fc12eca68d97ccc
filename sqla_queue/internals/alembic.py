"""What autogenerate offers only to `env.py`, or to nobody. This doesn't import Alembic."""

from collections.abc import Callable
from typing import Any


def add_name_filter(context: Any, is_included: Callable[..., bool]) -> None:
    """As if `env.py` had passed it as `include_name`."""
    context._name_filters.append(is_included)


def is_in_external_transaction(context: Any) -> bool:
    """Did `env.py` begin a transaction before it configured Alembic?"""
    return bool(context.migration_context._in_external_transaction)
