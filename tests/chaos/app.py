"""The application that every producer and worker process of a run imports."""

import asyncio
import os
import sys
import threading
import time

from sqlalchemy import create_engine, func, select

from sqla_queue import Abort, AsyncContext, Context, JobQueue, Limit, Locked, RowQueue
from tests.chaos import dead_hooks, debounce, obstacles, workflows, workload
from tests.chaos.ledger import Ledger
from tests.chaos.tables import Effect, Job, Parcel, Receipt, Tally

NAME = os.environ["CHAOS_NAME"]
WITHOUT = os.environ["CHAOS_WITHOUT"]
# So that faults find jobs in mid-run, and runs that could overlap do. Without fencing, a freeze
# has to catch a handler before its write for the harm to show.
_PAUSE = 0.1 if WITHOUT == "fencing" else 0.01
_PAUSE_ON_HOT_ROW = 0.002  # any longer, and the producers would mostly wait for its lock

ledger = Ledger(os.environ["CHAOS_LEDGER"])
engine = create_engine(os.environ["CHAOS_URL"], pool_size=workload.CONCURRENCY)


def flow_control(**options):
    return {} if WITHOUT == "flow-control" else options


def end_with_parent():
    def watch():
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


jobs = JobQueue(Job, engine, **flow_control(fair_by=Job.tenant_id))
parcels = RowQueue(Parcel, engine)
reindex = debounce.define(jobs)
doomed = dead_hooks.define(jobs)
obstacles.define(jobs)
request_workflows = workflows.define(jobs)


def _write(ctx, kind, number):
    started = ledger.started(number)
    time.sleep(_PAUSE)
    ctx.session.add(Effect(kind=kind, number=number, started=started))


@jobs.task
def plain(number: int):
    ledger.started(number)


@jobs.task
async def plain_async(number: int):
    ledger.started(number)


@jobs.task(backoff=0.1)
def flaky(ctx: Context, number: int):
    if ctx.attempt == 1:
        raise ValueError("The first attempt always fails")
    ledger.started(number)


@jobs.task(backoff=0.1)
def write(ctx: Context, number: int, kind: str):
    _write(ctx, kind, number)
    if number % 4 == 0:
        ctx.session.flush()  # which gives the job a transaction of its own
    if kind == "serial" and number % 7 == 0 and ctx.attempt == 1:
        ctx.session.flush()
        raise ValueError("A retry must keep its place in line")


@jobs.task(backoff=0.1)
async def write_async(ctx: AsyncContext, number: int):
    started = ledger.started(number)
    await asyncio.sleep(_PAUSE)
    ctx.session.add(Effect(kind="write_async", number=number, started=started))


def _increment(ctx, kind, number, tally):
    started, total = ledger.started(number), tally.total
    time.sleep(_PAUSE_ON_HOT_ROW)
    tally.total = total + 1
    ctx.session.add(Effect(kind=kind, number=number, started=started))


@jobs.task(backoff=0.1)
def increment(ctx: Context, number: int, tally: Tally):
    _increment(ctx, "increment", number, tally)
    if number % 2:
        ctx.session.flush()  # a job's own transaction has a check of its own


@jobs.task(backoff=0.1)
def increment_locked(ctx: Context, number: int, tally: Locked[Tally]):
    _increment(ctx, "increment_locked", number, tally)


@jobs.task(backoff=0.1)
async def increment_async(ctx: AsyncContext, number: int, tally: Tally):
    started, total = ledger.started(number), tally.total
    await asyncio.sleep(_PAUSE_ON_HOT_ROW)
    tally.total = total + 1
    ctx.session.add(Effect(kind="increment_async", number=number, started=started))


@jobs.task(backoff=0.1, commits=True)
def staged(ctx: Context, number: int):
    started = ledger.started(number)
    time.sleep(_PAUSE)
    ctx.session.add(Effect(kind="checkpoint", number=number, started=started))
    ctx.session.commit()
    ledger.note("checkpoints", number=number, started=started)
    time.sleep(_PAUSE)
    ctx.session.add(Effect(kind="staged", number=number, started=started))
    if number % 5 == 0 and ctx.attempt == 1:
        raise ValueError("The checkpoint must outlast this, and what followed it must not")


@parcels.handler(backoff=0.1)
def deliver(ctx: Context, parcel: Parcel):
    _write(ctx, "row", parcel.number)


@jobs.task(backoff=0.1, **flow_control(limit=Limit(running=workload.RUNNING_LIMIT)))
def capped(ctx: Context, number: int):
    _write(ctx, "capped", number)


_RATE_LIMITED = flow_control(limit=Limit(rate=workload.RATE, per=workload.RATE_PER))


@jobs.task(backoff=0.1, **_RATE_LIMITED)
def paced(ctx: Context, number: int):
    _write(ctx, "paced", number)


@jobs.task(name="burst", **_RATE_LIMITED)
def burst():
    ledger.note("burst")


@jobs.batch_task(size=workload.BATCH_SIZE, backoff=0.1)
def store(ctx: Context, items: list[tuple[int, bool]]):
    for number, _ in items:
        started = ledger.started(number)
        ctx.session.add(Effect(kind="item", number=number, started=started, seen=len(items)))
    ctx.session.flush()
    if any(is_bad for _, is_bad in items):
        raise Abort("A bad item")


@jobs.task(backoff=0.1)
def refresh(ctx: Context, key: int):
    started = time.time()
    seen = ctx.session.scalar(select(func.count()).where(Receipt.unique_key == key))
    ctx.session.add(Effect(kind="unique", number=ctx.job_id, started=started, key=key, seen=seen))


@jobs.task(cron="* * * * * *", backoff=0.1)
def tick(ctx: Context):
    ctx.session.add(Effect(kind="tick", number=int(ctx.tick.timestamp()), started=time.time()))


@jobs.task(name=f"roll call of {NAME}")
def answer():
    ledger.note("answers", name=NAME)
