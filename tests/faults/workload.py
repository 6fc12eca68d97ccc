"""The application that worker processes load in these tests. Its handlers leave traces in files."""

import asyncio
import ctypes
import multiprocessing
import os
import signal
import time
from pathlib import Path

from sqlalchemy import create_engine, make_url, update
from sqlalchemy.ext.asyncio import create_async_engine

from sqla_queue import AsyncContext, Context, JobQueue, Locked
from tests.support.app import Effect, Job, Order

LISTENERS = (
    "SELECT pid FROM pg_stat_activity WHERE datname = current_database()"
    " AND application_name = 'sqla_queue listener' AND query = 'SELECT 1'"
)

_hoard = []


def trace(name):
    with Path(f"{name}.trace").open("a") as file:
        file.write(f"{os.getpid()}\n")


def hold_the_gil(seconds):
    """A C call that keeps the GIL, as a regular expression or a numerical library may."""
    until = time.monotonic() + seconds
    while (left := until - time.monotonic()) > 0:  # a signal ends the call early
        ctypes.PyDLL(None).usleep(int(left * 1e6))


def wait_for_file(name):
    while not Path(name).exists():
        time.sleep(0.01)


def define(engine):
    jobs = JobQueue(Job, engine)

    @jobs.task
    def write(ctx: Context, number: int):
        ctx.session.add(Effect(number=number))
        return os.getpid()

    @jobs.task
    async def write_async(ctx: AsyncContext, number: int):
        ctx.session.add(Effect(number=number))

    @jobs.task
    def gated(ctx: Context, number: int, locks_orders: bool = False):
        ctx.session.add(Effect(number=number))
        if locks_orders:
            ctx.session.execute(update(Order).values(receipts=Order.receipts + 1))
        trace(f"gated{number}")
        wait_for_file("gate")
        return os.getpid()

    @jobs.task
    def increment(order: Order):
        trace("increment")
        order.receipts += 1

    @jobs.task(timeout=0.2, max_attempts=1)
    def take_turns(order: Locked[Order]):
        trace("turn")

    @jobs.task
    def crunch(seconds: float):
        trace("crunch")
        hold_the_gil(seconds)

    @jobs.task(timeout=0.2, max_attempts=1)
    def overrun(holds_gil: bool):
        hold_the_gil(600) if holds_gil else time.sleep(600)

    @jobs.task(max_attempts=2)
    def poison():
        time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)

    @jobs.task(max_attempts=1)
    def crash(code: int):
        os.kill(os.getpid(), -code) if code < 0 else os._exit(code)

    @jobs.task(max_attempts=1)
    async def bystander(ctx: AsyncContext, number: int):
        await asyncio.sleep(0.3)
        ctx.session.add(Effect(number=number))

    @jobs.task
    def leak(megabytes: int):
        _hoard.append(b"x" * (megabytes << 20))
        return os.getpid()

    @jobs.task
    def fork_and_terminate():
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
        child.start()
        time.sleep(0.1)
        child.terminate()
        child.join()
        return child.exitcode

    @jobs.task
    def connect_elsewhere():
        raise RuntimeError("Could not reach amqp://shop:hunter2@broker/orders")

    return jobs


def idle_queue(engine):
    """Its worker runs none of the tasks above, but takes back their expired leases."""
    jobs = JobQueue(Job, engine)
    jobs.task(name="anything")(lambda: None)
    return jobs


if given := os.environ.get("WORKLOAD_URL"):
    if os.environ.get("WORKLOAD_WAITS_AT_IMPORT"):
        trace("import")
        wait_for_file("imported")
    is_async = make_url(given).get_driver_name() == "asyncpg"
    jobs = define((create_async_engine if is_async else create_engine)(given))
