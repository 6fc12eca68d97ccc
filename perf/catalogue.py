"""The systems that can be measured. Each has an adapter of the same name in `perf.systems`."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from perf.comparison import BROKER_MARK
from perf.systems import System
from perf.workload import Workload


@dataclass(frozen=True)
class Entry:
    """One system with one choice of settings: a row in the results."""

    system: str
    variant: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)  # passed to the adapter
    role: Literal["subject", "peer", "broker"] = "peer"  # ratios are to the best peer
    supports: frozenset[str] = frozenset({"delay"})  # see Workload.needs
    pooled: bool = False  # the worker connects through PgBouncer
    # What a slow system works in about two seconds, from so many slots upwards.
    most_jobs: Mapping[int, int] = field(default_factory=dict)
    packages: tuple[str, ...] = ()  # from PyPI, for a virtual environment of its own
    programs: tuple[str, ...] = ()  # from conda-forge
    module: str = ""  # that of its adapter, if it isn't named after the system

    @property
    def name(self) -> str:
        name = f"{self.system}, {self.variant}" if self.variant else self.system
        return name + BROKER_MARK if self.role == "broker" else name

    def shortened(self, load: Workload) -> Workload:
        """The load, with no more jobs than this system should be given."""
        limits = [jobs for slots, jobs in self.most_jobs.items() if slots <= load.slots]
        return replace(load, jobs=min(load.jobs, max(limits, default=load.jobs)))

    @property
    def adapter(self) -> type[System]:
        module = importlib.import_module(f"perf.systems.{self.module or self.system}")
        adapter: type[System] = module.Adapter
        return adapter


ROUTING = frozenset({"delay", "queues", "priorities", "retries"})


def library(variant: str, **options: Any) -> Entry:
    return Entry("sqla_queue", variant, options, role="subject", supports=ROUTING | {"rows"})


SYNC = library("def")
ASYNC = library("async def", asynchronous=True)
PGQUEUER = Entry("pgqueuer", supports=ROUTING)
BEANQUEUE = Entry(
    "beanqueue",
    supports=frozenset({"delay", "rows"}),
    most_jobs={1: 1500},
    packages=("beanqueue==1.2.0", "psycopg2-binary"),
)
RABBITMQ = Entry(
    "rabbitmq",
    role="broker",
    supports=frozenset(),
    most_jobs={1: 15_000, 100: 40_000},
    packages=("pika",),
    programs=("rabbitmq-server=4",),
)
PEERS = (
    PGQUEUER,
    Entry("pgmq", packages=("pgmq[async]==1.1.4",)),
    Entry("awa", most_jobs={1: 2000, 100: 9000, 1000: 16_000}, packages=("awa-pg==0.6.9",)),
    Entry(
        "oban", most_jobs={1: 5000, 100: 7000}, packages=("oban==0.7.0",), programs=("python=3.12",)
    ),
    Entry("procrastinate", most_jobs={1: 1200}, packages=("procrastinate==3.10.0",)),
    BEANQUEUE,
    Entry("dbos", most_jobs={1: 1200}, packages=("dbos==3.9.0",)),
    Entry(
        "celery",
        "Redis",
        role="broker",
        supports=frozenset(),
        most_jobs={1: 2500},
        packages=("celery[redis]==5.7.0",),
        programs=("redis-server",),
    ),
    RABBITMQ,
)
CATALOGUE = (SYNC, ASYNC, *PEERS)
