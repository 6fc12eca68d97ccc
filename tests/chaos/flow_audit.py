"""The rules of flow control, checked on the runs that were accepted.

A run that lost its lease may overlap anything, but nothing that it wrote is kept.
"""

from bisect import bisect
from collections import Counter, defaultdict
from itertools import combinations, pairwise

from tests.chaos import workload

_A_FLOOD = 3000
"""The backlog from which a small tenant's wait says something about fairness."""


def findings(evidence, *, has_faults):
    return {
        "unique: two jobs waiting under one key": _waiting_twice(evidence),
        "unique: requests that no run saw": _unseen_requests(evidence),
        "serial: out of order or overlapping": _out_of_line(evidence),
        "limit: too many running": _too_many_running(evidence),
        "limit: started too fast": _too_fast(evidence),
        "dependencies: ran before a parent": _before_parents(evidence),
        "cron: ticks doubled or missed": _wrong_ticks(evidence),
        "batches: too large, or a bad item kept": _wrong_batches(evidence),
        "fair shares: waited behind another tenant": _unfair_waits(evidence, has_faults),
    }


def _grouped(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _waiting_twice(evidence):
    """A job waits at least from its commit until `UNIQUE_DELAY` after its transaction began."""
    cases = []
    for key, transactions in _grouped(evidence.committed, workload.unique_key).items():
        requests = _grouped(
            ((job, t) for t in transactions for job in evidence.events["written"][t]["unique_ids"]),
            lambda request: request[0],
        )
        waits = [
            (
                max(evidence.when("committed", t) or float("inf") for _, t in asked),
                min(evidence.when("begun", t) for _, t in asked) + workload.UNIQUE_DELAY,
            )
            for asked in requests.values()
        ]
        if any(max(a[0], b[0]) < min(a[1], b[1]) for a, b in combinations(waits, 2)):
            cases.append(key)
    return cases


def _unseen_requests(evidence):
    runs = _grouped(evidence.effects["unique"], lambda run: run.key)
    requests = Counter(map(workload.unique_key, evidence.committed))
    return [key for key, count in requests.items() if all(run.seen < count for run in runs[key])]


def _out_of_line(evidence):
    lines = _grouped(evidence.effects["serial"], lambda run: workload.serial_key(run.number))
    return [
        (first.number, second.number)
        for line in lines.values()
        for first, second in pairwise(line)
        if second.number < first.number or second.started < first.written
    ]


def _too_many_running(evidence):
    cases, running = [], []
    for run in evidence.effects["capped"]:
        running = [other for other in running if other.written > run.started] + [run]
        if len(running) > workload.RUNNING_LIMIT:
            cases.append([each.number for each in running])
    return cases


def _too_fast(evidence):
    """Counts from enqueues, not between starts, since a handler starts some time after its claim.

    Of the jobs enqueued since any moment, at most `RATE` more can start in each `RATE_PER`.
    """
    starts = sorted(
        (at, evidence.when("begun", workload.transaction_of(number)))
        for number in evidence.owed["paced"]
        for at in evidence.starts.get(number, ())
    )
    sent, *burst = (entry["at"] for entry in evidence.burst)
    since = {
        moment: [at for at, begun in starts if begun >= moment]
        for moment in {begun for _, begun in starts}
    }
    return [
        moment
        for moment, times in (since | {sent: sorted(burst)}).items()
        if any(at - moment < n // workload.RATE * workload.RATE_PER for n, at in enumerate(times))
    ]


def _before_parents(evidence):
    cases = []
    for parent_kind, child_kind in pairwise(["parent", "join", "tail"]):
        written = {run.number: run.written for run in evidence.effects[parent_kind]}
        for child in evidence.owed[child_kind]:
            parents = workload.contents(workload.transaction_of(child))[parent_kind]
            ready = max(written.get(parent, float("inf")) for parent in parents)
            if any(at < ready for at in evidence.starts.get(child, ())):
                cases.append(child)
    return cases


def _wrong_ticks(evidence):
    """The schedule is every second, and no outage is long enough for ticks to be skipped."""
    ticks = Counter(run.number for run in evidence.effects["tick"])
    if not ticks:
        return ["none ran"]
    last = max(*ticks, int(evidence.faults_over_at) - 2)
    return [tick for tick in range(min(ticks), last + 1) if ticks[tick] != 1]


def _wrong_batches(evidence):
    bad = set(evidence.owed["bad_item"])
    items = evidence.effects["item"]
    return [run.number for run in items if run.seen > workload.BATCH_SIZE or run.number in bad]


def _unfair_waits(evidence, has_faults):
    """In order of arrival, the small tenant would wait for all of the big one's backlog."""
    flood = evidence.owed["plain"] + evidence.owed["plain_async"]
    acknowledged = {t: entry["at"] for t, entry in evidence.events["committed"].items()}
    arrived = sorted(filter(None, (acknowledged.get(workload.transaction_of(n)) for n in flood)))
    started = sorted(evidence.starts[n][0] for n in flood if n in evidence.starts)
    judged, cases = 0, []
    for number in evidence.owed["small_tenant"]:
        at = acknowledged.get(workload.transaction_of(number))
        if at and number in evidence.starts:
            backlog = bisect(arrived, at) - bisect(started, at)
            went_first = bisect(started, evidence.starts[number][0]) - bisect(started, at)
            judged += backlog >= _A_FLOOD
            if backlog >= _A_FLOOD and went_first > 0.75 * backlog:
                cases.append((number, went_first, backlog))
    if not judged:
        return ["the backlog never grew enough to tell"]
    # A job that a fault catches between its claim and its start waits out its lease.
    excused = judged // 10 if has_faults else 0
    return cases if len(cases) > excused else []
