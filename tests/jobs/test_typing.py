"""What a type checker sees."""

import re
import subprocess
import sys
from pathlib import Path

PROGRAM = """
from collections.abc import AsyncIterator
from typing import Any, assert_type

from sqlalchemy import create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from sqla_queue import *

class Base(DeclarativeBase): ...

class Job(JobMixin, Base):
    __tablename__ = "jobs"

class Order(QueueMixin, Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)

jobs = JobQueue(Job, create_engine(""))

@jobs.task(queue="mail")
def send(ctx: Context, order: Order, copies: int = 1) -> str: return ""

@jobs.task
def plain(number: int) -> int: return number

@jobs.task(commits=True)
def charge(order: Locked[Order]) -> None:
    assert_type(order, Order)

@jobs.task
async def fetch(ctx: AsyncContext, url: str) -> None: ...

@jobs.task(retry_on=(OSError, KeyError))
def poll(error: OSError) -> None:
    jobs.task(retry_on=OSError)
    jobs.task(retry_on=(error,))  # wrong
    Retry("soon")  # wrong
    raise Retry(5, reason="busy") from error

@jobs.task(aliases=["old"], unique=lambda account: account, debounce=30, debounce_max=60)
def reindex(ctx: Context, account: int) -> None:
    ctx.session.enqueue(reindex.using(unique=("a", 1), debounce=None), account)
    ctx.session.enqueue(reindex.using(debounce=1), "1")  # wrong
    reindex.using(debounce="30s")  # wrong
    reindex.using(unique=lambda: 1.5)  # wrong
    assert_type(ctx.session.enqueue(jobs.named("a").using(delay=1), any=1), JobHandle)
    jobs.named("a").using(priority="high")  # wrong
    jobs.task(aliases=[1])  # wrong
    assert_type(jobs.reschedule(ctx.session, 1, delay=0, priority=2, queue="b"), int)
    jobs.reschedule(ctx.session, 1, run_at=5)  # wrong

@send.on_dead
def not_sent(ctx: Context, order: Order, copies: int = 1) -> None:
    print(ctx.dead_job.last_error)
    ctx.dead_job.attempts.upper()  # wrong

@send.on_dead(max_attempts=3, queue="other")
async def not_sent_either(order: Order | None, copies: int = 1) -> None: ...

@plain.on_dead  # wrong
def other_type(number: str) -> None: ...

@plain.on_dead(max_attempts=3)  # wrong
def one_more(ctx: Context, number: int, error: Exception) -> None: ...

@jobs.on_dead
async def report(ctx: AsyncContext, job: JobRecord) -> None: ...

@jobs.on_dead  # wrong
def report_id(job: int) -> None: ...

late = JobQueue(Job)
late.bind(create_engine(""))
late.bind("postgresql://")  # wrong

@late.lifespan
async def clients() -> AsyncIterator[int]:
    yield 1

@late.around
async def scope(ctx: JobContext[Any]) -> AsyncIterator[None]:
    yield

late.lifespan(scope)  # wrong
late.around(clients)  # wrong

@late.task
async def stateful(ctx: AsyncContext[int], number: int) -> None:
    assert_type(ctx.state, int)
    ctx.session.enqueue(stateful, 1)
    ctx.session.enqueue(stateful, "1")  # wrong
    ctx.enqueued_at + 1  # wrong
    ctx.columns["tenant_id"] = 1  # wrong

def produce(session: QueueSession, other: Session, ctx: Context, order: Order) -> None:
    assert_type(session.enqueue(send, order=order), JobHandle)
    session.enqueue(send.using(priority=1, delay=5), order, 2)
    session.enqueue(fetch, "u")
    session.enqueue(charge, order)
    session.enqueue(charge, 1)  # wrong
    session.enqueue(order, priority=1)
    enqueue(other, plain, 1)
    assert_type(send(ctx, order), str)
    assert_type(session.claim(Order, limit=2), list[Order])
    assert_type(session.enqueue_many(plain, [{"number": 1}]), JobBatch)
    assert_type(jobs.get(other, 1), JobRecord | None)
    session.complete(order)
    ctx.state.client.get(ctx.state["url"])

    session.enqueue(send, order=order.id)  # wrong
    session.enqueue(send)  # wrong
    session.enqueue(send, order, copy=2)  # wrong
    session.enqueue(send.using(priority=1), order, "2")  # wrong
    session.enqueue(fetch, 1)  # wrong
    enqueue(other, plain, "1")  # wrong
    ctx.session.enqueue(plain, None)  # wrong
    send.using(priority="high")  # wrong
    send.using(expires=60)
    send.using(expires="1h")  # wrong
    jobs.task(expires="1h")  # wrong
    send(order)  # wrong

async def later(number: int) -> str: return ""

def workflow(ctx: Context, order: Order, session: Session) -> None:
    assert_type(ctx.step("a", plain, 1), int)
    assert_type(ctx.wait_for("a", int, timeout=5), int)
    assert_type(ctx.run("a", send.using(priority=1), order), str)
    assert_type(ctx.run("a", fetch, url="u"), None)
    assert_type(ctx.map("a", plain, [{"number": 1}]), list[int])
    ctx.run("a", jobs.named("elsewhere"), anything=1)
    assert_type(jobs.send(session, "a", 1, to=7), int)

    ctx.step("a", plain, "1")  # wrong
    ctx.step("a", plain, 1).upper()  # wrong
    ctx.run("a", send, order.id)  # wrong
    ctx.run("a", later, 1)  # wrong
    ctx.sleep("a", "1h")  # wrong

async def workflow_async(ctx: AsyncContext) -> None:
    assert_type(await ctx.step("a", later, 1), str)
    assert_type(await ctx.step("a", plain, 1), int)
    assert_type(await ctx.wait_for("a", int), int)
    assert_type(await ctx.map("a", fetch, []), list[None])

    await ctx.step("a", later, "1")  # wrong
    await ctx.run("a", plain)  # wrong
    ctx.sleep("a", 1)  # wrong

async def produce_async(session: AsyncQueueSession, order: Order) -> None:
    assert_type(session.enqueue(plain, 1), JobHandle)
    assert_type(await session.claim(Job), list[Job])
    assert_type(await jobs.get(session, 1), JobRecord | None)
    await session.complete(order)

    session.enqueue(plain, order)  # wrong
    session.enqueue_many(plain, [])  # wrong
"""


def test_mypy_catches_exactly_the_wrong_calls(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    root = Path(__file__).parents[2]
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", program], cwd=root, capture_output=True, text=True
    )
    flagged = {int(line) for line in re.findall(r"program.py:(\d+): error", checked.stdout)}
    wrong = {n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert flagged == wrong, checked.stdout + checked.stderr
