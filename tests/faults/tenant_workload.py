"""A queue with two tenants, for workers in processes of their own."""

import ctypes
import os

from sqlalchemy import create_engine

from sqla_queue import Context, JobQueue
from tests.support.app import Job

jobs = JobQueue(Job, create_engine(os.environ["WORKLOAD_URL"]), schemas=["acme", "bolt"])


@jobs.task
def hog(ctx: Context, seconds: int):
    ctypes.PyDLL(None).sleep(seconds)  # unlike CDLL, this keeps the GIL
    return ctx.schema, ctx.attempt


@jobs.task
def crash(ctx: Context):
    if ctx.attempt == 1:
        os._exit(3)
    return ctx.schema, ctx.attempt
