"""Another service's jobs, which go through the same table while a test runs."""

import threading
from contextlib import contextmanager, suppress
from itertools import count

from sqlalchemy.exc import OperationalError

from sqla_queue import Abort, JobQueue
from tests.support.app import Job
from tests.support.waiting import wait_until

QUEUE = "traffic"
_PAUSE = 0.1


@contextmanager
def live_traffic(app):
    """Ten jobs a second of the task `visit`, of which every fifth dies."""
    jobs, is_over = JobQueue(Job, app.engine), threading.Event()

    @jobs.task(queue=QUEUE)
    def visit(number: int):
        if number % 5 == 0:
            raise Abort(f"visitor {number} left")

    def enqueue():
        for number in count():
            with suppress(OperationalError):  # a test may stop the database
                app.enqueue(visit, number)
            if is_over.wait(_PAUSE):
                return

    thread = threading.Thread(target=enqueue)
    with jobs.worker(queues=[QUEUE], concurrency=2):
        thread.start()
        try:
            wait_until(lambda: app.sql("SELECT id FROM jobs WHERE status = 'dead'"))
            yield
        finally:
            is_over.set()
            thread.join()
