"""Dead hooks in a run: jobs that die in several ways, and the audit of one hook for each death."""

import time
from collections import Counter

from sqlalchemy import exists, select

from sqla_queue import Abort, Context, JobRecord
from tests.chaos.tables import Effect

FIRST, AGAIN, REPORT = "dead hook", "dead hook again", "dead report"
FATES = ("retried", "parent", "child", "discarded", "hook dies")
MEANT_TO_DIE = "(task = 'doomed' OR (task = 'doomed.on_dead' AND payload::text LIKE '%hook dies%'))"

_PAUSE = 0.01
_DEATHS = """
    SELECT id * 1000000 + date_part('microseconds', finished_at)::bigint % 1000000, task
    FROM jobs WHERE status = 'dead'
"""


def define(jobs):
    @jobs.task(max_attempts=2, backoff=0.1)
    def doomed(number: int, fate: str):
        time.sleep(_PAUSE)
        raise ValueError if fate == "parent" else Abort

    @doomed.on_dead(backoff=0.1)
    def give_up(ctx: Context, number: int, fate: str):
        is_again = ctx.session.scalar(
            select(exists().where(Effect.kind == FIRST, Effect.number == number))
        )
        _write(ctx, AGAIN if is_again else FIRST, number)
        if fate == "hook dies":
            raise Abort
        if fate == "discarded":
            jobs.discard(ctx.session, ctx.dead_job)
        elif fate == "retried" and not is_again:
            jobs.retry(ctx.session, ctx.dead_job)

    @jobs.on_dead(backoff=0.1)
    def report(ctx: Context, job: JobRecord):
        _write(ctx, REPORT, job.id * 1_000_000 + job.finished_at.microsecond)  # one for each death

    return doomed


def _write(ctx, kind, number):
    ctx.session.add(Effect(kind=kind, number=number, started=time.time()))
    time.sleep(_PAUSE)


def _numbers(transaction):
    return {fate: transaction * len(FATES) + index for index, fate in enumerate(FATES)}


def request(session, task, transaction):
    handles = {}
    for fate, number in _numbers(transaction).items():
        after = handles["parent"] if fate == "child" else ()
        handles[fate] = session.enqueue(task.using(after=after), number, fate)


def owed(transaction):
    """The effects that its task's hook must write."""
    numbers = _numbers(transaction)
    del numbers["hook dies"]
    return [(AGAIN, numbers["retried"]), *((FIRST, number) for number in numbers.values())]


def findings(evidence, query):
    expected = Counter(each for transaction in evidence.committed for each in owed(transaction))
    ran = Counter((kind, run.number) for kind in (FIRST, AGAIN) for run in evidence.effects[kind])
    reported = {run.number for run in evidence.effects[REPORT]}
    deaths = query(_DEATHS)
    of_hooks = {death for death, task in deaths if "on_dead" in task}
    meant = {death for death, task in deaths if task in ("doomed", "store")}
    return {
        "dead hooks: a death ran none": [*(expected - ran), *(meant - reported)],
        "dead hooks: one too many": [*(ran - expected), *(of_hooks & reported)],
    }
