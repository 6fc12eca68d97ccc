"""Rows that the database refuses and transactions left open, which must hold up no other job.

They are in place from before the first job until all the others have finished. Then they are taken
away, and the jobs that they held up have to end too.
"""

import math
import time
from contextlib import suppress

from sqlalchemy import NullPool, create_engine, select
from sqlalchemy.exc import DBAPIError

from sqla_queue import Context, JobQueue, QueueSession
from tests.chaos.tables import Job

TASK = "obstructed"
IS_OBSTRUCTED = f"task = '{TASK}'"
_COPIES = 3

# For each kind of row, the writes that are refused. `OLD` and `NEW` are as in a trigger.
_REFUSED = {
    "claim": "NEW.status = 'processing'",
    "retry": "OLD.status = 'processing' AND NEW.status = 'pending'",
    "completion": "TG_OP = 'DELETE'",
    "any write": "true",
    "any write once claimed": "OLD.status = 'processing'",
}
_MUST_DIE = ("claim", "retry", "completion")
# A job that was refused just before the rule went can be made dead just after.
_BURIED_WITHIN = 1
_MESSAGE = "refused by an obstacle"
_KIND = "payload ->> 'kind'"


def define(jobs):
    @jobs.task(name=TASK, backoff=0.1, max_attempts=1000)
    def obstructed(ctx: Context, kind: str):
        if kind == "retry":
            raise ValueError("Its retry is refused")

    return obstructed


class Obstacles:
    def __init__(self, run):
        self._run = run
        self._jobs = JobQueue(Job, create_engine(run.server.url, poolclass=NullPool))
        self._task = define(self._jobs)
        self._user, self._look_at = None, math.inf
        self._gone_at = math.inf
        self.transactions = 0

    def place(self):
        cases = " ".join(f"WHEN '{kind}' THEN {when}" for kind, when in _REFUSED.items())
        self._refuse_when(f"CASE OLD.{_KIND} {cases} END")
        self._run.query(
            "CREATE TRIGGER obstruct AFTER UPDATE OR DELETE ON jobs FOR EACH ROW"
            f" WHEN (OLD.{IS_OBSTRUCTED}) EXECUTE FUNCTION obstruct()"
        )
        with self._session() as session, session.begin():
            session.enqueue_many(self._task, [{"kind": kind} for kind in _REFUSED] * _COPIES)
        self._look_at = 0.0
        self.keep_open()

    def keep_open(self):
        """Have a user's transaction open. A fault may have ended the last, or the server."""
        if time.monotonic() < self._look_at:
            return
        self._look_at = time.monotonic() + 0.5
        with suppress(DBAPIError):
            if self._user and self._user.scalar(select(1)):
                return
        self.close()
        self._user = self._session()
        try:
            self._touch_jobs(self._user)
        except DBAPIError:
            self.close()

    def _touch_jobs(self, session):
        """Cancel and lock jobs that are about to come due, and others that wait behind such."""
        soon = self._task.using(delay=1)
        touched = {"cancelled": [], "locked": []}
        for kind, jobs in touched.items():
            serial = soon.using(serial=f"{kind} {time.time()}")
            ahead, parent = session.enqueue(serial, "ahead"), session.enqueue(soon, "ahead")
            session.flush()
            calls = (soon, serial, self._task.using(after=[ahead, parent]))
            jobs += [session.enqueue(each, kind) for each in calls]
        session.commit()
        for job in touched["cancelled"]:
            self._jobs.cancel(session, job.id)
        ids = [job.id for job in touched["locked"]]
        session.execute(select(Job.id).where(Job.id.in_(ids)).with_for_update())
        self.transactions += 1

    def _refuse_when(self, condition):
        self._run.query(
            "CREATE OR REPLACE FUNCTION obstruct() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN"
            f" IF ({condition}) THEN RAISE '{_MESSAGE}' USING ERRCODE = '42501'; END IF;"
            " RETURN NULL; END $$"
        )

    def close(self):
        user, self._user = self._user, None
        if user:
            with suppress(DBAPIError):
                user.close()

    def take_away(self):
        self.close()
        self._look_at = math.inf
        self._refuse_when("false")
        self._gone_at = time.time()

    @property
    def have_ended(self):
        return not self._run.query(f"SELECT 1 FROM jobs WHERE {IS_OBSTRUCTED} AND status <> 'dead'")

    def findings(self):
        left = self._run.query(
            f"SELECT {_KIND}, status, last_error, finished_at FROM jobs WHERE {IS_OBSTRUCTED}"
        )
        dead = [kind for kind, status, error, _ in left if status == "dead" and _MESSAGE in error]
        return {
            "obstacles: no transaction was left open": [] if self.transactions else ["ever"],
            "obstacles: job did not end after them": [row for row in left if row[1] != "dead"],
            "obstacles: refused job not dead of that": [
                kind for kind in _MUST_DIE if dead.count(kind) != _COPIES
            ],
            "obstacles: other job dead": [
                row for row in left if row[1] == "dead" and not self._may_have_died(*row)
            ],
        }

    def _may_have_died(self, kind, status, error, at):
        as_the_rule_went = abs(at.timestamp() - self._gone_at) < _BURIED_WITHIN
        return kind in _MUST_DIE or (kind in _REFUSED and _MESSAGE in error and as_the_rule_went)

    def _session(self):
        # After a failover, the run has another server.
        return QueueSession(create_engine(self._run.server.url, poolclass=NullPool))
