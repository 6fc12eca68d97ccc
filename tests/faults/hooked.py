"""An application whose jobs take their worker's process with them, and have dead hooks."""

import os
import signal
import time

from sqlalchemy import create_engine

from sqla_queue import Context, JobQueue
from tests.support.app import Effect, Job

jobs = JobQueue(Job, create_engine(os.environ["WORKLOAD_URL"]))


@jobs.task(max_attempts=2, backoff=0, retry_on=KeyError, timeout=1)
def fatal(hangs: bool):
    time.sleep(600) if hangs else os.kill(os.getpid(), signal.SIGKILL)


@fatal.on_dead
def give_up(ctx: Context, hangs: bool):
    ctx.session.add(Effect(number=ctx.dead_job.attempts))
    if ctx.attempt == 1:
        ctx.session.flush()
        os.kill(os.getpid(), signal.SIGKILL)
