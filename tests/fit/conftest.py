from contextlib import AsyncExitStack

import pytest
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import DeclarativeBase

from tests.support.app import ASYNC_DRIVER, SYNC_DRIVER


@pytest.fixture
def make_engine(url):
    engines = []

    def make(driver=SYNC_DRIVER, **options):
        engines.append(create_engine(url.set(drivername=f"postgresql+{driver}"), **options))
        return engines[-1]

    yield make
    for engine in engines:
        engine.dispose()


@pytest.fixture
async def make_async_engine(url):
    async with AsyncExitStack() as stack:

        def make(driver=ASYNC_DRIVER, **options):
            engine = create_async_engine(url.set(drivername=f"postgresql+{driver}"), **options)
            stack.push_async_callback(engine.dispose)
            return engine

        yield make


@pytest.fixture
def engine(make_engine):
    return make_engine()


@pytest.fixture
def Base():
    class Base(DeclarativeBase):
        pass

    return Base
