"""An application that `sqla-queue` can reach only through its factory."""

import os
from pathlib import Path

from sqlalchemy import create_engine

from sqla_queue import Context, JobQueue
from tests.support.app import Effect, Job

jobs = JobQueue(Job)


def note(words):
    with Path("notes").open("a") as notes:
        print(os.getpid(), words, file=notes)


def create_jobs():
    jobs.bind(create_engine(os.environ["WORKLOAD_URL"]))
    return jobs


@jobs.lifespan
async def process_id():
    note("set-up")
    if Path("no-key").exists():
        raise LookupError("the API key is missing")
    yield os.getpid()
    note("clean-up")
    if Path("no-flush").exists():
        raise OSError("the buffer could not be flushed")


@jobs.task
def record(ctx: Context):
    note("job")
    ctx.session.add(Effect(number=ctx.state))
