"""Celery on Redis: the solo pool, late acknowledgements, no results, and nothing on disk."""

from contextlib import AbstractContextManager

from celery import Celery
from redis import Redis
from sqlalchemy import URL

from perf import brokers
from perf.systems import System
from perf.workload import Handler, Workload


class Adapter(System):
    handler: Handler

    def __init__(self, url: URL, load: Workload) -> None:
        super().__init__(url, load)
        address = url.render_as_string(hide_password=False)
        self.redis = Redis.from_url(address)
        self.app = Celery(broker=address)
        self.app.conf.update(
            task_acks_late=True, task_ignore_result=True, worker_prefetch_multiplier=load.slots
        )

        def run(n: int, text: str) -> None:
            self.handler.run(n, text)

        self.task = self.app.task(name="noop")(run)

    @classmethod
    def serve(cls, url: URL) -> AbstractContextManager[URL]:
        return brokers.redis()

    def install(self) -> None:
        self.redis.ping()

    def enqueue(self, numbers: range) -> None:
        with self.app.producer_or_acquire() as producer:
            for payload in self.load.payloads(numbers):
                self.task.apply_async(kwargs=payload, producer=producer)

    def work(self, handler: Handler) -> None:
        self.handler = handler
        quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
        self.app.worker_main(["worker", "--pool=solo", "--concurrency=1", *quiet])

    def waiting(self) -> int:
        return int(self.redis.llen("celery"))

    def finished(self) -> int:
        return self.load.jobs - self.waiting() - int(self.redis.hlen("unacked"))
