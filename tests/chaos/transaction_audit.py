"""The rules of the handler's transaction: no lost update, and what `commits=True` promises."""

from collections import Counter, defaultdict
from itertools import chain, pairwise

from tests.chaos import workload


def findings(evidence):
    owed, stored = _increments(evidence), Counter(evidence.tallies)
    return {
        "lost updates": list((owed - stored).elements()),
        "updates that nobody committed": list((stored - owed).elements()),
        "commits=True: a commit was lost": _lost_checkpoints(evidence),
        "commits=True: committed without the claim": _stale_checkpoints(evidence),
        "ways to commit that no job took": list({"shared", "own"} - _ways(evidence).keys()),
    }


def figures(evidence):
    ways, checkpoints = _ways(evidence), evidence.effects["checkpoint"]
    return {
        "effects written by shared commits": ways["shared"],
        "effects written in a job's own transaction": ways["own"],
        "increments of hot rows": _increments(evidence).total(),
        "commits in the middle of a run": len(checkpoints),
        "  repeated by a retry": len(checkpoints) - len({run.number for run in checkpoints}),
    }


def _ways(evidence):
    effects = chain.from_iterable(evidence.effects.values())
    return Counter("shared" if "committer" in effect.writer else "own" for effect in effects)


def _increments(evidence):
    """How many were committed on each row, by producers and by jobs."""
    runs = (run for kind in workload.INCREMENTS for run in evidence.effects[kind])
    by_jobs = (workload.transaction_of(run.number) for run in runs)
    return Counter(map(workload.tally_of, chain(evidence.receipts, by_jobs)))


def _lost_checkpoints(evidence):
    stored = {(run.number, run.started) for run in evidence.effects["checkpoint"]}
    completed = {(run.number, run.started) for run in evidence.effects["staged"]}
    return sorted((evidence.checkpoints | completed) - stored)


def _stale_checkpoints(evidence):
    """A job's claims follow one another, and none follows its completion.

    A run that commits under its claim has held it from its start until its write. So such runs
    cannot overlap, or start later than the one that completed the job.
    """
    runs_of = defaultdict(list)
    for run in evidence.effects["checkpoint"]:
        runs_of[run.number].append(run)
    completing = {run.number: run.started for run in evidence.effects["staged"]}
    return [
        number
        for number, runs in runs_of.items()
        if runs[-1].started > completing.get(number, float("inf"))
        or any(first.written > second.started for first, second in pairwise(runs))
    ]
