"""asyncpg shows neither its socket nor whether a query is under way.

It also takes its cache settings only before connecting, when no pooler has been seen yet.
"""

import asyncio
import gc
from typing import Any


def socket_of(driver: Any) -> Any:
    return driver._transport.get_extra_info("socket")


def is_awaiting_reply(driver: Any) -> bool:
    # The pending reply is kept in a C field, which only the garbage collector can see.
    fields = gc.get_referents(driver._protocol)
    return any(asyncio.isfuture(each) and not each.done() for each in fields)


def stop_preparing(adapter: Any) -> None:
    """Both SQLAlchemy's adapter and the driver's connection in it keep prepared statements."""
    driver = adapter.driver_connection
    adapter._prepared_statement_cache = None
    adapter._prepared_statement_name_func = lambda: ""
    driver._stmt_cache_enabled = False
    driver._stmt_cache.clear()
    # While asyncpg looks types up it sets `jit` for the session, which a pooler shares.
    driver._server_caps = driver._server_caps._replace(jit=False)
