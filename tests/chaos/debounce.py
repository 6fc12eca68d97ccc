"""Debounce in a run: its task, each transaction's requests, and the audit that the last one ran.

The wait is about as long as a transaction, so requests keep racing the claim and each other.
"""

import time

from sqla_queue import Context
from tests.chaos import workload
from tests.chaos.tables import Effect

KIND = "debounced"
_OPTIONS = {"unique": lambda key: key, "debounce": 0.03, "debounce_max": 0.1}
_REQUESTS = 5


def reindex(ctx: Context, key: int, version: int):
    if ctx.attempt == 1 and key % 3 == 0:
        raise ValueError("A request that comes during the backoff must run too")
    ctx.session.add(Effect(kind=KIND, number=version, started=time.time(), key=key))


def define(jobs):
    return jobs.task(backoff=0.1)(reindex).using(**_OPTIONS)


def final_version(transaction):
    """The last of the transaction's requests, apart from one that it undoes."""
    return transaction * _REQUESTS + 3


def request(session, task, transaction):
    key, final = workload.unique_key(transaction), final_version(transaction)
    session.enqueue_many(task, [{"key": key, "version": final - back} for back in (3, 2)])
    for back in (1, 0):
        session.enqueue(task, key, final - back)
    savepoint = session.begin_nested()
    session.enqueue(task, key, final + 1)
    session.flush()
    savepoint.rollback()


def findings(evidence):
    """A transaction notes "written" while it has the job locked, so the notes are in order."""
    in_order = sorted(evidence.committed, key=lambda each: evidence.when("written", each))
    last = {workload.unique_key(each): final_version(each) for each in in_order}
    ran = {run.number for run in evidence.effects[KIND]}
    # An earlier request may run too, if the job was overdue and so took no more.
    committed = {final_version(each) - back for each in in_order for back in range(4)}
    return {
        "debounce: the last request never ran": sorted(set(last.values()) - ran),
        "debounce: an undone request ran": sorted(ran - committed),
    }
