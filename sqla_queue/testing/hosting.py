"""What a `drain()` has to offer its jobs in a worker's place: an event loop, and the lifespans."""

import asyncio
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from sqlalchemy.util import await_only

from sqla_queue.base_queue import BaseQueue
from sqla_queue.handling.environment import Host
from sqla_queue.worker.definition import QueueDefinition
from sqla_queue.worker.executors import own_event_loop
from sqla_queue.worker.lifespan import Lifespans


@contextmanager
def hosting(queues: Sequence[BaseQueue], *, is_async: bool) -> Iterator[list[QueueDefinition]]:
    """`is_async` says whether the test's session is, so that this runs on the test's loop."""
    with ExitStack() as stack:
        loop = asyncio.get_running_loop() if is_async else None
        # A sync session blocks this thread, and with it any loop that the test has there.
        if not loop and any(queue._definition.may_await for queue in queues):
            loop = stack.enter_context(own_event_loop())
        definitions = [queue._definition.hosted_by(Host(loop)) for queue in queues]
        with Lifespans(definitions):
            yield definitions


def run_async(call: Coroutine[Any, Any, object], host: Host, *, is_async: bool) -> None:
    if is_async:
        await_only(call)
    else:
        assert host.loop
        asyncio.run_coroutine_threadsafe(call, host.loop).result()
