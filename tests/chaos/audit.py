"""Holding a run against the four promises, and the rules of transactions and flow control."""

from collections import Counter
from dataclasses import dataclass
from itertools import chain, pairwise

from tests.chaos import (
    dead_hooks,
    debounce,
    flow_audit,
    transaction_audit,
    workflow_audit,
    workflows,
    workload,
)
from tests.chaos.evidence import Evidence
from tests.chaos.obstacles import IS_OBSTRUCTED

_DEAD = f"""
    SELECT task, last_error FROM jobs
    WHERE status = 'dead' AND NOT (task = 'store' AND payload::text LIKE '%true%')
    AND NOT {dead_hooks.MEANT_TO_DIE} AND NOT {IS_OBSTRUCTED}
    UNION ALL SELECT 'parcel', queue_last_error FROM parcels WHERE queue_status = 'dead'
"""


@dataclass
class Report:
    figures: dict
    faults: Counter
    resumptions: list
    """Seconds from each return of the server to the first accepted run that began after it."""
    findings: dict
    """For each thing that must not happen, the cases of it."""

    @property
    def failures(self):
        return {name: cases[:5] for name, cases in self.findings.items() if cases}

    def __str__(self):
        rows = {**self.figures, "faults": self.faults.total()}
        rows |= {f"  {kind.replace('_', ' ')}": n for kind, n in sorted(self.faults.items())}
        if self.resumptions:
            rows["most seconds from the server's return to work"] = round(max(self.resumptions), 2)
        rows |= {name: len(cases) for name, cases in self.findings.items()}
        lines = [f"{name:<52}{value:>12,}" for name, value in rows.items()]
        return "\n".join(lines + [f"FAILED {name}: {c}" for name, c in self.failures.items()])


def audit(ledger, query, plan, seen, seconds):
    """`seen` has the findings that only the live system could show."""
    evidence = Evidence(ledger, query)
    effects = list(chain.from_iterable(evidence.effects.values()))
    # A checkpoint is committed in the middle of a run, so a retry may repeat it.
    # A workflow has several effects of a kind, which its own audit counts.
    repeating = {"checkpoint", *workflows.WRITES}
    written = Counter((each.kind, each.number) for each in effects if each.kind not in repeating)
    owed = set(chain.from_iterable(evidence.owed.values()))
    faults = Counter(entry["kind"] for entry in ledger.entries("faults"))
    findings = {
        "lost": _lost(evidence, written),
        "doubled effects": [job for job, times in written.items() if times > 1],
        "jobs from rolled-back transactions": sorted(evidence.starts.keys() - owed),
        "dead without cause": query(_DEAD),
        **seen,
        "faults that never struck": list(Counter(f.__name__ for f in plan.faults) - faults),
        **transaction_audit.findings(evidence),
        **debounce.findings(evidence),
        **dead_hooks.findings(evidence, query),
        **workflow_audit.findings(evidence),
        **flow_audit.findings(evidence, has_faults=bool(plan.faults)),
    }
    events = evidence.events
    in_doubt = events["begun"].keys() - events["committed"].keys() - events["rolled back"].keys()
    figures = {
        "seconds": round(seconds),
        "most seconds without any job starting": round(_longest_lull(evidence), 1),
        "jobs committed": len(owed),
        "  writing through ctx.session": len(owed)
        - sum(len(evidence.owed[kind]) for kind in workload.WITHOUT_SESSION),
        "  started more than once": sum(len(starts) > 1 for starts in evidence.starts.values()),
        **transaction_audit.figures(evidence),
        **workflow_audit.figures(evidence),
        "unique jobs": len(evidence.effects["unique"]),
        "debounced jobs": len(evidence.effects[debounce.KIND]),
        "deaths that a hook reported": len(evidence.effects[dead_hooks.REPORT]),
        "cron ticks": len(evidence.effects["tick"]),
        "transactions committed": len(evidence.committed),
        "  without the producer hearing of it": len(in_doubt & evidence.receipts),
        "transactions rolled back": len(events["rolled back"]),
        "transactions broken off": len(in_doubt - evidence.receipts),
        "processes that exited by themselves": len(ledger.entries("exits")),
    }
    resumptions = [_resumption(effects, entry["at"]) for entry in ledger.entries("returns")]
    return Report(figures, faults, resumptions, findings)


def _lost(evidence, written):
    def has_run(kind, number):
        if kind in workload.WITHOUT_SESSION or kind == "bad_item":
            return number in evidence.starts
        return (kind, number) in written

    owed = ((kind, number) for kind, numbers in evidence.owed.items() for number in numbers)
    return [job for job in owed if not has_run(*job)]


def _longest_lull(evidence):
    starts = sorted(chain.from_iterable(evidence.starts.values()))
    return max((later - earlier for earlier, later in pairwise(starts)), default=0)


def _resumption(effects, returned):
    later = (effect.written for effect in effects if effect.started > returned)
    return min(later, default=float("inf")) - returned
