"""Local imitations of hosted services, each of the one habit that matters to a queue."""

import asyncio
import re
import threading
from contextlib import contextmanager, suppress

import asyncpg
import psycopg

_ENCRYPTION_REQUESTS = (b"\x04\xd2\x16\x2f", b"\x04\xd2\x16\x30")
_READY = b"Z\0\0\0\x05I"
_BACKEND_KEY = re.compile(rb"(?s)K\0\0\0\x0c....")
_WAL_FUNCTIONS = ("pg_current_wal_insert_lsn", "pg_last_wal_replay_lsn", "pg_ls_waldir")


def imitate_aurora(app):
    """Make the WAL functions of this one database raise."""
    for name in _WAL_FUNCTIONS:
        [result] = app.sql(f"SELECT pg_get_function_result('{name}()'::regprocedure)")
        result = "TABLE (size bigint)" if "record" in result else result
        app.sql(f"ALTER FUNCTION {name}() RENAME TO real_{name}")
        app.sql(
            f"CREATE FUNCTION pg_catalog.{name}() RETURNS {result} LANGUAGE plpgsql AS $$ BEGIN "
            "RAISE object_not_in_prerequisite_state USING MESSAGE = 'wal_level must be logical'; "
            "END $$"
        )


@contextmanager
def background_loop():
    loop = asyncio.SelectorEventLoop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    async def cancel_all():
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    try:
        yield loop
    finally:
        asyncio.run_coroutine_threadsafe(cancel_all(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def proxy(url, *, pins_to=None, rejects_listen=False):
    """Give the loopback URL of a proxy that makes up process ids, as Neon's direct endpoint does.

    With `pins_to`, a client moves to that address at its first LISTEN. From a transaction pooler
    to a session pooler, that is how RDS Proxy pins a client.
    """

    async def connect(to, startup):
        path = f"{to.query['host']}/.s.PGSQL.{to.query['port']}"
        reader, writer = await asyncio.open_unix_connection(path)
        writer.write(startup)
        return reader, writer

    async def pass_replies(server, client):
        while data := await server.read(65536):
            client.write(_BACKEND_KEY.sub(b"K\0\0\0\x0c\x8a\xbc\xde\xf0", data))
        client.close()

    async def serve(requests, client):
        while (startup := await requests.read(65536))[4:8] in _ENCRYPTION_REQUESTS:
            client.write(b"N")
        replies, server = await connect(url, startup)
        replying, pin = asyncio.create_task(pass_replies(replies, client)), pins_to
        try:
            with suppress(ConnectionError, asyncio.CancelledError):
                while data := await requests.read(65536):
                    if pin and b"LISTEN " in data:
                        replying.cancel()
                        server.close()
                        (replies, server), pin = await connect(pin, startup), None
                        await replies.readuntil(_READY)
                        replying = asyncio.create_task(pass_replies(replies, client))
                    server.write(data.replace(b"LISTEN ", b"REJECT ") if rejects_listen else data)
        finally:
            server.close()
            client.close()

    with background_loop() as loop:
        starting = asyncio.start_server(serve, "127.0.0.1", 0)
        listener = asyncio.run_coroutine_threadsafe(starting, loop).result()
        port = listener.sockets[0].getsockname()[1]
        try:
            yield url.difference_update_query(["host", "port"]).set(host="127.0.0.1", port=port)
        finally:
            loop.call_soon_threadsafe(listener.close)


class Connector:
    """Like Cloud SQL's, it connects only on the event loop that it was made on."""

    def __init__(self, url, driver="asyncpg"):
        self._loop = asyncio.get_running_loop()
        self._dsn = url.set(drivername="postgresql").render_as_string(hide_password=False)
        self._driver = driver

    def check_loop(self):
        if asyncio.get_running_loop() is not self._loop:
            raise LookupError("The running event loop is not the connector's")

    async def connect_async(self):
        self.check_loop()
        if self._driver == "asyncpg":
            return await asyncpg.connect(self._dsn)
        return await psycopg.AsyncConnection.connect(self._dsn)
