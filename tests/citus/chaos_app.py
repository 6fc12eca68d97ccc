"""The application of the fault run on Citus. As a program, it is a worker or the producer."""

import os
import sys
import threading
import time
from itertools import count

from sqlalchemy import create_engine, update
from sqlalchemy.exc import DBAPIError

from sqla_queue import Context, JobQueue, Locked, QueueSession
from sqla_queue.cli import main
from tests.chaos.ledger import Ledger
from tests.chaos.tables import Effect, Job, Receipt, Tally
from tests.citus.test_chaos import BACKLOG, KINDS, LEASE, SCHEMAS, schema_of

ledger = Ledger(os.environ["CHAOS_LEDGER"])
engine = create_engine(os.environ["CHAOS_URL"], pool_size=10)
jobs = JobQueue(Job, engine, schemas=SCHEMAS)


def _write(ctx, kind, number):
    started = ledger.started(number)
    ctx.session.add(Effect(kind=kind, number=number, started=started))


@jobs.task(backoff=0.1, max_attempts=100)
def write(ctx: Context, receipt: Receipt, kind: str):
    _write(ctx, kind, receipt.transaction)
    if kind == "own":
        ctx.session.flush()
    if kind == "serial" and receipt.transaction % 7 == 0 and ctx.attempt == 1:
        raise ValueError("A retry must keep its place in line")


@jobs.task(backoff=0.1, max_attempts=100)
def increment(ctx: Context, tally: Tally, number: int):
    tally.total += 1
    _write(ctx, "increment", number)


@jobs.task(backoff=0.1, max_attempts=100)
def increment_locked(ctx: Context, tally: Locked[Tally], number: int):
    tally.total += 1
    _write(ctx, "locked", number)


def produce():
    for number in count():
        if ledger.entries("faults over"):
            return
        # Jobs of a tenant that is away cannot start, so the wait is bounded.
        if number * len(KINDS) > ledger.count_starts() + BACKLOG:
            time.sleep(0.2)
        its_engine = engine.execution_options(schema_translate_map={None: schema_of(number)})
        try:
            with QueueSession(its_engine) as session:
                _fill(session, number)
                session.rollback() if number % 10 == 0 else session.commit()
        except DBAPIError:
            time.sleep(0.05)
        else:
            ledger.note("rolled back" if number % 10 == 0 else "committed", number=number)


def _fill(session, number):
    session.add(receipt := Receipt(transaction=number, unique_key=0))
    parents = [session.enqueue(write, receipt, kind) for kind in ("shared", "own")]
    session.enqueue(write.using(after=parents), receipt, "child")
    session.enqueue(write.using(serial="line"), receipt, "serial")
    tally = session.get(Tally, number % 2)
    session.enqueue(increment, tally, number)
    session.enqueue(increment_locked, tally, number)
    session.execute(update(Tally).where(Tally.id == tally.id).values(total=Tally.total + 1))


def _end_with_parent():
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if sys.argv[1] == "producer":
        produce()
    else:
        main(["worker", "tests.citus.chaos_app:jobs", "--concurrency=10", f"--lease={LEASE}"])
