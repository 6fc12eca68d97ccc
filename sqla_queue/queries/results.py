"""Waiting for a job's result."""

import asyncio
import time
from typing import Any

from sqlalchemy import Engine
from sqlalchemy.util import await_only

from sqla_queue.errors import JobFailed, JobNotFound
from sqla_queue.queries import records
from sqla_queue.schema.columns import Key, QueueColumns
from sqla_queue.status import Status

_FIRST_PAUSE = 0.005
_LONGEST_PAUSE = 0.25


def wait_for_result(engine: Engine, c: QueueColumns, key: Key, timeout: float) -> Any:
    engine = engine.execution_options(isolation_level="READ COMMITTED")
    deadline, pause = time.monotonic() + timeout, _FIRST_PAUSE
    name = f"Job {', '.join(map(str, key))}"
    while True:
        with engine.connect() as connection:
            record = records.get(connection, c, key)
        if record is None:
            raise JobNotFound(
                f"{name} is neither live nor in history. Commit before waiting for it; "
                "its result is kept only as long as history is"
            )
        if record.status == Status.DONE:
            return record.result
        if record.status.is_final:
            raise JobFailed(f"{name} is {record.status}: {record.last_error or 'no error'}")
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError(f"{name} is still {record.status}")
        if engine.dialect.is_async:
            await_only(asyncio.sleep(min(pause, left)))
        else:
            time.sleep(min(pause, left))
        pause = min(pause * 1.5, _LONGEST_PAUSE)
