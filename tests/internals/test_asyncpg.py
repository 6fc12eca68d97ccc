"""The private names of asyncpg still mean what `internals/asyncpg.py` takes them to."""

import asyncio
import socket

import pytest
from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine

from sqla_queue.internals import asyncpg


@pytest.fixture
async def connection(url):
    engine = create_async_engine(url.set(drivername="postgresql+asyncpg"))
    async with engine.connect() as connection:
        yield connection
    await engine.dispose()


async def test_the_socket_and_a_query_under_way_can_be_seen(connection):
    driver = (await connection.get_raw_connection()).driver_connection
    assert asyncpg.socket_of(driver).type == socket.SOCK_STREAM
    assert not asyncpg.is_awaiting_reply(driver)
    query = asyncio.create_task(driver.execute("SELECT pg_sleep(0.05)"))
    await asyncio.sleep(0)
    assert asyncpg.is_awaiting_reply(driver)
    await query
    assert not asyncpg.is_awaiting_reply(driver)


async def test_no_statement_stays_prepared_once_that_is_turned_off(connection):
    raw = await connection.get_raw_connection()
    asyncpg.stop_preparing(raw.dbapi_connection)
    await connection.execute(text("SELECT 'by the adapter'"))
    await raw.driver_connection.fetch("SELECT 'by the driver'")
    prepared = await connection.scalars(text("SELECT statement FROM pg_prepared_statements"))
    assert [each for each in prepared if "by the" in each] == []
    assert not raw.driver_connection._server_caps.jit
