"""What `JobQueue` and `RowQueue` share: looking at jobs, managing them, and working them."""

import asyncio
import time
from typing import Any, TypeVar, Unpack

from sqlalchemy.orm import Session
from sqlalchemy.util import await_only

from sqla_queue import options as check
from sqla_queue.durations import Duration
from sqla_queue.errors import JobFailed, JobNotFound
from sqla_queue.handling.runner import AroundHook
from sqla_queue.hooks import EnqueueHook
from sqla_queue.operations import counts, manage, presence, records
from sqla_queue.operations.presence import WorkerRecord
from sqla_queue.operations.records import JobRecord
from sqla_queue.operations.selection import key_of, selection
from sqla_queue.operations.sessions import SessionMethod, connection_for
from sqla_queue.sql.elements import Condition
from sqla_queue.status import Status
from sqla_queue.worker.definition import QueueDefinition
from sqla_queue.worker.settings import WorkerOptions
from sqla_queue.worker.worker import Worker

Around = TypeVar("Around", bound=AroundHook)
OnEnqueue = TypeVar("OnEnqueue", bound=EnqueueHook)

_FIRST_LOOK = 0.005
_SLOWEST_LOOK = 0.25


class BaseQueue:
    """Methods that take a session work in its transaction, and are awaited if it is async.

    `job` is an id, a handle or an instance of the model. `jobs` may also be a list of those.
    """

    def __init__(self, definition: QueueDefinition, enqueue_hooks: list[EnqueueHook]) -> None:
        self.definition = definition
        self.columns = definition.columns
        self._enqueue_hooks = enqueue_hooks

    def worker(self, **options: Unpack[WorkerOptions]) -> Worker:
        """A worker for this process: use it in `with` or `async with`, or call its `run()`."""
        return Worker(self, **options)

    def around(self, hook: Around) -> Around:
        """Register a function that takes a job's context and returns a context manager."""
        self.definition.around.append(hook)
        return hook

    def on_enqueue(self, hook: OnEnqueue) -> OnEnqueue:
        """Register a function of a task's name, its queue and a dict of headers to add to."""
        self._enqueue_hooks.append(hook)
        return hook

    @SessionMethod
    def get(self, session: Session, job: Any) -> JobRecord | None:
        """The job, live or in history."""
        key = key_of(session, self.columns, job)
        return records.get(connection_for(session, self.columns), self.columns, key)

    @SessionMethod
    def wait(self, session: Session, job: Any, *, timeout: Duration = 60) -> Any:
        """Wait for a committed job and return its result. No connection is held meanwhile.

        Raises `JobFailed` if it ends dead or cancelled, and `TimeoutError` if time runs out.
        """
        c, key = self.columns, key_of(session, self.columns, job)
        engine = session.get_bind(c.mapper).engine
        deadline, pause = time.monotonic() + check.seconds(timeout, "timeout"), _FIRST_LOOK
        name = f"Job {', '.join(map(str, key))}"
        while True:
            with engine.execution_options(isolation_level="READ COMMITTED").connect() as connection:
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
            pause = min(pause * 1.5, _SLOWEST_LOOK)

    @SessionMethod
    def cancel(self, session: Session, jobs: Any = None, *, where: Condition | None = None) -> int:
        """Cancel unfinished jobs, and return how many. Running ones are told to stop."""
        return manage.cancel(session, self.columns, selection(session, self.columns, jobs, where))

    @SessionMethod
    def retry(self, session: Session, jobs: Any = None, *, where: Condition | None = None) -> int:
        """Give dead jobs their attempts back, end the backoff of others, and return how many."""
        return manage.retry(session, self.columns, selection(session, self.columns, jobs, where))

    @SessionMethod
    def discard(self, session: Session, jobs: Any = None, *, where: Condition | None = None) -> int:
        """Delete dead jobs, and return how many. An application's rows only leave the queue."""
        return manage.discard(session, self.columns, selection(session, self.columns, jobs, where))

    @SessionMethod
    def pause(self, session: Session, queue: str | None = None) -> None:
        """Stop claims from one named queue, or from all. Running jobs carry on."""
        manage.pause(session, self.columns, queue)

    @SessionMethod
    def resume(self, session: Session, queue: str | None = None) -> None:
        """Undo `pause()` for one named queue, or for all."""
        manage.resume(session, self.columns, queue)

    @SessionMethod
    def paused(self, session: Session) -> list[str]:
        """The names of the paused queues. "*" stands for all."""
        return manage.paused(session, self.columns)

    @SessionMethod
    def counts(self, session: Session, queue: str | None = None) -> dict[Status, int]:
        """How many jobs there are in each status, history included."""
        if session.autoflush:
            session.flush()
        return counts.counts(connection_for(session, self.columns), self.columns, queue)

    @SessionMethod
    def workers(self, session: Session) -> list[WorkerRecord]:
        """The live workers, and those that went silent within the last hour."""
        return presence.workers(connection_for(session, self.columns), self.columns)
