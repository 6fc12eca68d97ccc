"""The systems that can be measured. Each has an adapter of the same name in `perf.systems`."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from perf.systems import System


@dataclass(frozen=True)
class Entry:
    """One system with one choice of settings: a row in the results."""

    system: str
    variant: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)  # passed to the adapter
    is_peer: bool = True
    supports: frozenset[str] = frozenset({"delay"})  # see Workload.needs
    pooled: bool = False  # the worker connects through PgBouncer
    share: float = 1  # a slow system gets this part of the jobs, which keeps a run short
    packages: tuple[str, ...] = ()  # from PyPI, for a virtual environment of its own
    programs: tuple[str, ...] = ()  # from conda-forge

    @property
    def name(self) -> str:
        return f"{self.system}, {self.variant}" if self.variant else self.system

    @property
    def adapter(self) -> type[System]:
        adapter: type[System] = importlib.import_module(f"perf.systems.{self.system}").Adapter
        return adapter


ROUTING = frozenset({"delay", "queues", "priorities", "retries"})


def library(variant: str, **options: Any) -> Entry:
    return Entry("sqla_queue", variant, options, is_peer=False, supports=ROUTING | {"rows"})


SYNC = library("def")
ASYNC = library("async def", asynchronous=True)
PGQUEUER = Entry("pgqueuer", supports=ROUTING)
BEANQUEUE = Entry(
    "beanqueue",
    "one thread",
    supports=frozenset({"delay", "rows"}),
    share=0.1,
    packages=("beanqueue==1.2.0", "psycopg2-binary"),
)
PEERS = (
    PGQUEUER,
    Entry("awa", share=0.4, packages=("awa-pg==0.6.9",)),
    Entry("oban", share=0.25, packages=("oban==0.7.0",), programs=("python=3.12",)),
    Entry("procrastinate", share=0.05, packages=("procrastinate==3.10.0",)),
    BEANQUEUE,
    replace(BEANQUEUE, variant="threads", options={"threaded": True}, share=0.02),
    Entry("dbos", share=0.02, packages=("dbos==3.9.0",)),
    Entry(
        "celery",
        "Redis",
        supports=frozenset(),
        share=0.1,
        packages=("celery[redis]==5.7.0",),
        programs=("redis-server",),
    ),
    Entry("rabbitmq", supports=frozenset(), packages=("pika",), programs=("rabbitmq-server=4",)),
)
CATALOGUE = (SYNC, ASYNC, *PEERS)
