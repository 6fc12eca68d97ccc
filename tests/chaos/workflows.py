"""Workflows in a run: steps, a sleep, messages, children and checkpoints, `def` and `async def`.

Each write is an effect whose `number` is its workflow's and whose `key` is its place among those
of its kind. Steps and children draw a random value, and the workflow's last write is the sum of
the values that it was given, so a replay that gives another value shows.
"""

import asyncio
import random
import time
from dataclasses import dataclass

from sqla_queue import AsyncContext, Context
from tests.chaos.tables import Effect

STEP, MESSAGE, CHILD, LAP, END = "step", "message", "child", "lap", "workflow"
WRITES = {STEP: 3, MESSAGE: 3, CHILD: 3, LAP: 3, END: 1}
"""How many effects of each kind a workflow owes."""
UNDONE = -1
"""The message that is sent in a savepoint, which is rolled back."""

_PAUSE = 0.01
_MOST_PATIENCE = 5


@dataclass
class Note:
    place: int


def numbers(transaction):
    """Its two workflows: a `def` one and an `async def` one."""
    return [2 * transaction, 2 * transaction + 1]


def define(jobs):
    """Returns the function that adds a transaction's workflows."""

    @jobs.task(backoff=0.1)
    def child(ctx: Context, number: int, place: int) -> int:
        return _draw(ctx, CHILD, number, place)

    @jobs.task(backoff=0.1)
    def workflow(ctx: Context, number: int):
        drawn = [ctx.step("draw", _draw, ctx, STEP, number, place) for place in (0, 1)]
        ctx.sleep("nap", _PAUSE)
        for place in range(WRITES[MESSAGE]):
            for timeout in _timeouts():
                try:
                    note = ctx.wait_for("note", Note, timeout=timeout)
                    break
                except TimeoutError:
                    continue
            ctx.step("keep", _write, ctx, MESSAGE, number, place, note.place)
        drawn += ctx.map("twins", child, [{"number": number, "place": n} for n in (0, 1)])
        drawn.append(ctx.run("last child", child, number, 2))
        drawn.append(ctx.step("draw", _draw, ctx, STEP, number, 2))
        for lap in range(ctx.last_checkpoint or 0, WRITES[LAP]):
            _lap(ctx, number, lap)
            ctx.checkpoint(lap + 1)
        _write(ctx, END, number, 0, sum(drawn))

    @jobs.task(backoff=0.1)
    async def workflow_async(ctx: AsyncContext, number: int):
        drawn = [await ctx.step("draw", _draw_async, ctx, number, place) for place in (0, 1)]
        await ctx.sleep("nap", _PAUSE)
        for place in range(WRITES[MESSAGE]):
            for timeout in _timeouts():
                try:
                    note = await ctx.wait_for("note", Note, timeout=timeout)
                    break
                except TimeoutError:
                    continue
            await ctx.step("keep", _keep_async, ctx, number, place, note)
        drawn += await ctx.map("twins", child, [{"number": number, "place": n} for n in (0, 1)])
        drawn.append(await ctx.run("last child", child, number, 2))
        drawn.append(await ctx.step("draw", _draw_async, ctx, number, 2))
        for lap in range(ctx.last_checkpoint or 0, WRITES[LAP]):
            _lap(ctx, number, lap)
            await ctx.checkpoint(lap + 1)
        _write(ctx, END, number, 0, sum(drawn))

    @jobs.task(backoff=0.1)
    def courier(ctx: Context, to: int):
        """Sends all but the first message, at about the time that the workflow waits for them."""

        def send(place: int) -> None:
            jobs.send(ctx.session, "note", Note(place), to=to)

        for place in range(1, WRITES[MESSAGE]):
            ctx.sleep("walk", random.uniform(_PAUSE, 20 * _PAUSE))
            ctx.step("send", send, place)

    def request(session, transaction):
        handles = list(map(session.enqueue, (workflow, workflow_async), numbers(transaction)))
        savepoint = session.begin_nested()
        jobs.send(session, "note", Note(UNDONE), to=handles)
        savepoint.rollback()
        jobs.send(session, "note", Note(0), to=handles)
        for handle in handles:
            session.enqueue(courier, handle.id)

    return request


def _timeouts():
    """Short at first, so that they race the messages."""
    seconds = _PAUSE
    while True:
        yield (seconds := min(4 * seconds, _MOST_PATIENCE))


def _write(ctx, kind, number, place, value) -> None:
    ctx.session.add(Effect(kind=kind, number=number, key=place, seen=value, started=time.time()))


def _draw(ctx, kind, number, place) -> int:
    time.sleep(_PAUSE)
    value = _write_drawn(ctx, kind, number, place)
    if number % 4 == 0:
        ctx.session.flush()  # which gives the step a transaction of its own
    return value


async def _draw_async(ctx, number, place) -> int:
    await asyncio.sleep(_PAUSE)
    value = _write_drawn(ctx, STEP, number, place)
    if number % 4 == 1:
        await ctx.session.flush()
    return value


async def _keep_async(ctx, number, place, note) -> None:
    _write(ctx, MESSAGE, number, place, note.place)


def _write_drawn(ctx, kind, number, place):
    value = random.getrandbits(48)
    _write(ctx, kind, number, place, value)
    if number % 3 == 0 and place == 1 and ctx.attempt == 1:
        raise ValueError("Earlier steps must outlast this, and this one's write must not")
    return value


def _lap(ctx, number, lap):
    _write(ctx, LAP, number, lap, None)
    if number % 5 == 0 and lap == 1 and ctx.attempt <= 2:
        raise ValueError("The next attempt must go on from the checkpoint")
