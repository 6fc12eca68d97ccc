"""Drives a real queue and the model with the same steps, any of which may be rolled back."""

import copy
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from sqlalchemy import text

from sqla_queue import Abort, LeaseLost
from tests.model.model import UNFINISHED, Model
from tests.support.app import Email, Job

# No deadline falls within 50 seconds of a time that the clock can show, so real time is no matter.
LEASES = st.sampled_from([150, 450])
DELAYS = st.sampled_from([0, 0, 0, 250])
LEAPS = st.sampled_from([100, 200, 500])

COMMITS = st.sampled_from([True, True, True, False])
NEWEST_FIRST = st.integers(0, 4)
OPTIONS = st.fixed_dictionaries(
    {"priority": st.integers(-1, 1), "max_attempts": st.integers(1, 3), "delay": DELAYS}
)

has_claims = precondition(lambda machine: machine.claims)


@dataclass
class Claim:
    row: object
    key: int
    number: int
    is_settled: bool = False


class QueueMachine(RuleBasedStateMachine):
    table: type
    prefix: str

    def __init__(self, app, queue):
        super().__init__()
        self.app, self.queue = app, queue
        self.model, self.keys, self.claims = Model(), [], []
        app.sql(f"DELETE FROM {self.table.__tablename__}")

    def add(self, session, options):
        """Enqueue something new, and return its key."""
        raise NotImplementedError

    @contextmanager
    def transaction(self, commits):
        before = copy.deepcopy(self.model)
        with self.app.Session(expire_on_commit=False) as session:
            yield session
            session.commit() if commits else session.rollback()
        if not commits:
            self.model = before

    @initialize(first=st.lists(OPTIONS, min_size=2, max_size=4), lease=LEASES)
    def start_busy(self, first, lease):
        for options in first:
            self.enqueue(options, commits=True)
        self.claim(2, lease, commits=True)

    @rule(options=OPTIONS, commits=COMMITS)
    def enqueue(self, options, commits):
        with self.transaction(commits) as session:
            self.keys.append(key := self.add(session, options))
            self.model.enqueue(key, **options)

    @rule(limit=st.integers(1, 3), lease=LEASES, commits=COMMITS)
    def claim(self, limit, lease, commits):
        with self.transaction(commits) as session:
            rows = session.claim(self.table, limit=limit, lease=lease)
            expected = self.model.claim(limit, lease)
            assert [row.id for row in rows] == [key for key, _ in expected]
            self.claims += [Claim(row, *each) for row, each in zip(rows, expected, strict=True)]

    @rule(seconds=LEAPS)
    def let_time_pass(self, seconds):
        earlier = ", ".join(
            f"{self.prefix}{column} = {self.prefix}{column} - interval '{seconds} seconds'"
            for column in ("run_at", "lease_expires_at")
        )
        self.app.sql(f"UPDATE {self.table.__tablename__} SET {earlier}")
        self.model.now += seconds

    @rule(lease=LEASES)
    def take_over_what_expired(self, lease):
        self.let_time_pass(500)
        self.claim(3, lease, commits=True)

    @has_claims
    @rule(which=NEWEST_FIRST, lease=LEASES, commits=COMMITS)
    def heartbeat(self, which, lease, commits):
        claim = _pick(self.claims, which)
        with self.transaction(commits) as session:
            if self.model.holds(claim.key, claim.number):
                session.heartbeat(claim.row, lease=lease)
                self.model.heartbeat(claim.key, lease)
            elif claim.is_settled:
                session.heartbeat(claim.row, lease=lease)
            else:
                with pytest.raises(LeaseLost):
                    session.heartbeat(claim.row, lease=lease)

    @has_claims
    @rule(which=NEWEST_FIRST, commits=COMMITS)
    def complete(self, which, commits):
        self.settle(which, commits, lambda s, row: s.complete(row), Model.complete)

    @has_claims
    @rule(which=NEWEST_FIRST, backoff=DELAYS, is_fatal=st.booleans(), commits=COMMITS)
    def fail(self, which, backoff, is_fatal, commits):
        error = Abort("no") if is_fatal else ValueError("no")
        self.settle(
            which,
            commits,
            lambda session, row: session.fail(row, error, backoff=backoff),
            lambda model, key: model.fail(key, backoff, is_fatal),
        )

    @has_claims
    @rule(which=NEWEST_FIRST, delay=st.none() | DELAYS, commits=COMMITS)
    def release(self, which, delay, commits):
        self.settle(
            which,
            commits,
            lambda session, row: session.release(row, delay=delay),
            lambda model, key: model.release(key, delay),
        )

    def settle(self, which, commits, for_real, in_model):
        claim = _pick(self.claims, which)
        with self.transaction(commits) as session:
            if self.model.holds(claim.key, claim.number):
                for_real(session, claim.row)
                in_model(self.model, claim.key)
                claim.is_settled = commits
            else:
                with pytest.raises(LeaseLost):
                    for_real(session, claim.row)

    @rule(which=NEWEST_FIRST, commits=COMMITS)
    def cancel(self, which, commits):
        self.manage("cancel", _pick(self.keys, which), commits)

    @rule(action=st.sampled_from(["retry", "retry", "discard"]), commits=COMMITS)
    def retry_or_discard_each(self, action, commits):
        for key in self.keys[-5:]:
            self.manage(action, key, commits)

    def manage(self, action, key, commits):
        with self.transaction(commits) as session:
            assert getattr(self.queue, action)(session, key) == getattr(self.model, action)(key)

    @invariant()
    def agrees_with_the_model(self):
        def summary(job):
            return job and (job.status, job.attempts, job.priority)

        with self.app.Session() as session:
            real = {key: summary(self.queue.get(session, key)) for key in self.keys}
        assert real == {key: summary(self.model.entries.get(key)) for key in self.keys}

    @invariant()
    def exactly_the_running_have_leases(self):
        leased = f"SELECT id FROM {self.table.__tablename__} WHERE {self.prefix}lease_expires_at"
        with self.app.engine.connect() as connection:
            live = set(connection.scalars(text(f"{leased} > now()")))
        running = {k: e for k, e in self.model.entries.items() if e.status == "processing"}
        assert live == {key for key, entry in running.items() if entry.expires > self.model.now}

    @rule()
    def nothing_is_stuck(self):
        """Whatever has happened, time and a willing claimer finish every job. Then undo that."""
        name, prefix = self.table.__tablename__, self.prefix
        with self.transaction(commits=False) as session:
            past = f"{prefix}run_at = 'epoch', {prefix}lease_expires_at = 'epoch'"
            session.execute(text(f"UPDATE {name} SET {past}"))
            while rows := session.claim(self.table, limit=3):
                session.complete(rows)
            jobs = filter(None, (self.queue.get(session, key) for key in self.keys))
            assert [job.id for job in jobs if job.status in UNFINISHED] == []


class JobMachine(QueueMachine):
    table, prefix = Job, ""

    def add(self, session, options):
        handle = session.enqueue(self.queue.tasks["nothing"].using(**options))
        session.flush()
        return handle.id


class RowMachine(QueueMachine):
    table, prefix = Email, "queue_"

    def add(self, session, options):
        session.enqueue(email := Email(), **options)
        session.flush()
        return email.id

    @rule(which=NEWEST_FIRST, options=OPTIONS, commits=COMMITS)
    def enqueue_again(self, which, options, commits):
        with self.transaction(commits) as session:
            if email := session.get(Email, _pick(self.keys, which)):
                session.enqueue(email, **options)
                self.model.enqueue(email.id, **options)


def _pick(items, from_the_end):
    return items[-1 - from_the_end % len(items)]
