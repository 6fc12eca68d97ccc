"""asyncpg shows neither its socket, nor how it connected, nor whether a query is under way.

It also takes its cache settings only before connecting, when no pooler has been seen yet.
"""

import asyncio
import gc
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

_SESSION_SETTINGS = """
SELECT name, setting FROM pg_catalog.pg_settings WHERE source = 'session'
UNION ALL SELECT 'role', current_user WHERE current_user <> session_user"""


def socket_of(driver: Any) -> Any:
    return driver._transport.get_extra_info("socket")


def is_awaiting_reply(driver: Any) -> bool:
    # The pending reply is kept in a C field, which only the garbage collector can see.
    fields = gc.get_referents(driver._protocol)
    return any(asyncio.isfuture(each) and not each.done() for each in fields)


async def way_to_reconnect(driver: Any) -> Callable[[], Awaitable[Any]]:
    """A function that connects as `driver` did, and with the settings that it has, on any loop."""
    from asyncpg import connect_utils

    parameters, settings = driver._params, await driver.fetch(_SESSION_SETTINGS)
    if callable(parameters.password):
        password = parameters.password()
        password = await password if inspect.isawaitable(password) else password
        parameters = parameters._replace(password=password)

    async def reconnect() -> Any:
        made = await connect_utils._connect_addr(
            addr=driver._addr,
            loop=asyncio.get_running_loop(),
            params=parameters,
            config=driver._config,
            connection_class=type(driver),
            record_class=record_class,
        )
        for name, value in settings:
            await made.execute("SELECT set_config($1, $2, false)", name, value)
        return made

    record_class = driver._protocol.get_record_class()
    return reconnect


def replace_driver(adapter: Any, driver: Any) -> None:
    adapter._connection = driver


def stop_preparing(adapter: Any) -> None:
    """Both SQLAlchemy's adapter and the driver's connection in it keep prepared statements."""
    driver = adapter.driver_connection
    adapter._prepared_statement_cache = None
    adapter._prepared_statement_name_func = lambda: ""
    driver._stmt_cache_enabled = False
    driver._stmt_cache.clear()
    # While asyncpg looks types up it sets `jit` for the session, which a pooler shares.
    driver._server_caps = driver._server_caps._replace(jit=False)
