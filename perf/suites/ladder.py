"""What each technique buys, from naive polling to this library and the SQL alone."""

from dataclasses import replace
from typing import Any

from perf import trials
from perf.bench import Bench
from perf.catalogue import ASYNC, SYNC, Entry
from perf.workload import Workload

SLOTS = 400  # eight workers with 50 jobs each


def rung(name: str, share: float = 1, **options: Any) -> Entry:
    return Entry("recipe", name, options, is_peer=False, share=share)


ONE_CLAIM = rung("+ one claim for all workers", batch=SLOTS, one_claimer=True)
LADDER = (
    replace(rung("naive polling", 0.1, skip_locked=False, index=False), is_peer=True),
    rung("+ SKIP LOCKED", 0.1, index=False),
    rung("+ a partial index", 0.1),
    rung("+ batches of 50", batch=50),
    ONE_CLAIM,
    replace(ONE_CLAIM, variant="+ PgBouncer", pooled=True),
    SYNC,
    ASYNC,
    replace(SYNC, variant="def, PgBouncer", pooled=True),
    rung("the SQL alone", batch=SLOTS, sql_alone=True),
)


def run(bench: Bench) -> None:
    load = Workload(bench.jobs(100_000), SLOTS)
    bench.race(
        "The ladder, against naive polling", trials.drain, load, entries=LADDER, usual=["all"]
    )
