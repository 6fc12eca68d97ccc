"""A pool has no public way to change how it connects, once it is made."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sqlalchemy import Pool


def wrap_creator(pool: Pool, wrapper: Callable[[Callable[[], Any]], Any]) -> None:
    """Have the pool connect through `wrapper`. Pools that are recreated from it do not."""
    create = pool._invoke_creator
    pool._invoke_creator = lambda record: wrapper(partial(create, record))
