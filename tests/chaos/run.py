"""One run: a server, producers and workers, faults spread over the jobs, and then the audit."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from types import SimpleNamespace

from sqlalchemy import NullPool, create_engine

from sqla_queue.testing.postgres import PostgresServer
from sqla_queue.testing.postgres.scratch import connect
from tests.chaos import hosts, workload
from tests.chaos.audit import audit
from tests.chaos.faults import promote_standby
from tests.chaos.fleet import Member
from tests.chaos.ledger import Ledger
from tests.chaos.obstacles import IS_OBSTRUCTED, Obstacles
from tests.chaos.proxy import Proxy
from tests.chaos.tables import Base
from tests.support.waiting import wait_until

WORKERS = 4
PATIENCE = 45
"""Seconds without progress after which a run is given up, and audited as it stands."""

_FAULTS_AT_ONCE = 2
_TRIES = 20
# Frequent checkpoints keep crash recovery short. Durability is as by default.
_SETTINGS = {"fsync": "on", "max_connections": "400", "max_wal_size": "256MB"}
_UNFINISHED = """
    SELECT task, status, id FROM jobs
    WHERE status <> 'dead' AND (task <> 'tick' OR enqueued_at < to_timestamp({since}))
    AND NOT {is_obstructed}
    UNION ALL
    SELECT 'parcel', queue_status, number FROM parcels WHERE queue_status NOT IN ('done', 'dead')
"""


@dataclass(frozen=True)
class Plan:
    jobs: int
    """The least number. Producers go on for as long as faults do."""
    faults: list
    seed: int = 1
    on_hosts: bool = False
    worker_options: tuple[str, ...] = ()
    without: str | None = None
    """What to take out, "fencing", "checking" or "flow-control", to see the audit notice."""


def carry_out(plan, folder):
    with ExitStack() as stack:
        return Run(plan, Ledger(folder), stack).carry_out()


class Run:
    def __init__(self, plan, ledger, stack):
        self._plan, self._ledger, self._stack = plan, ledger, stack
        self.server_in_use = threading.Lock()
        self._start_servers()
        arguments = ["tests.chaos.worker", *plan.worker_options]
        self.workers = [
            self._member(f"worker {index}", arguments, self._route(index))
            for index in range(WORKERS)
        ]
        self.producers = []
        self._obstacles = stack.enter_context(closing(Obstacles(self)))

    def carry_out(self):
        plan = self._plan
        if silent := self._call_the_roll():
            raise RuntimeError(f"{silent} did not start: see the logs in {self._ledger.folder}")
        self._obstacles.place()
        began = time.monotonic()
        for index in range(workload.PRODUCERS):
            arguments = ["tests.chaos.producer", index, plan.seed, plan.jobs]
            self.producers.append(self._member(f"producer {index}", arguments, self._route()))
        self._strike_all()
        self._ledger.note("faults over")
        self._wait(lambda: all(producer.has_finished for producer in self.producers))
        unfinished = _UNFINISHED.format(since=time.time(), is_obstructed=IS_OBSTRUCTED)
        self._wait(lambda: not self.query(f"{unfinished} LIMIT 1"), every=0.25)
        stuck, seconds = self.query(unfinished), time.monotonic() - began
        for worker in self.workers:
            worker.route.restore()
        self._obstacles.take_away()
        self._wait(lambda: self._obstacles.have_ended, every=0.25)
        silent = self._call_the_roll()
        stuck += self._send_a_burst()
        for member in self.workers + self.producers:
            member.kill()
        self._wait(lambda: not any(worker.orphans() for worker in self.workers), revives=False)
        seen = {
            "stuck": stuck,
            **self._obstacles.findings(),
            "workers that never came back": silent,
            "orphaned processes": [each for worker in self.workers for each in worker.orphans()],
        }
        (self._ledger.folder / "server.log").write_text(self.server.log())
        return audit(self._ledger, self.query, plan, seen, seconds)

    def query(self, statement):
        with connect(self.server.url) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def server_returned(self):
        """Note it, and give the workers time to be seen resuming before the server goes again."""
        self._ledger.note("returns")
        starts, deadline = self._ledger.count_starts(), time.monotonic() + 10
        wait_until(
            lambda: self._ledger.count_starts() > starts + 1000 or time.monotonic() > deadline
        )

    def _start_servers(self):
        settings = dict(_SETTINGS)
        if self._plan.on_hosts:
            hosts.make_bridge()
            settings["listen_addresses"] = hosts.SERVER_ADDRESS
        self.server = self._stack.enter_context(PostgresServer(settings=settings))
        Base.metadata.create_all(create_engine(self.server.url, poolclass=NullPool))
        if self._plan.on_hosts:
            with (self.server.data_directory / "pg_hba.conf").open("a") as rules:
                rules.write(f"host all all {hosts.SUBNET} scram-sha-256\n")
        if promote_standby in self._plan.faults:
            self.standby = self._stack.enter_context(self.server.standby())
            self.query("ALTER SYSTEM SET synchronous_standby_names = '*'")
            self.query("SELECT pg_reload_conf()")
            wait_until(
                lambda: self.query("SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'")
            )
        self.query("SELECT pg_reload_conf()")

    def _route(self, host_index=None):
        if self._plan.on_hosts and host_index is not None:
            return self._stack.enter_context(hosts.host(self.server, host_index))
        if self._plan.faults:
            return self._stack.enter_context(Proxy(self.server.url))
        return SimpleNamespace(url=self.server.url, restore=lambda: None)

    def _member(self, name, arguments, route):
        member = Member(name, arguments, route, self._ledger, self._plan.without)
        return self._stack.enter_context(member)

    def _strike_all(self):
        faults, strikes = self._plan.faults, []
        with ThreadPoolExecutor(_FAULTS_AT_ONCE) as pool:
            for index, fault in enumerate(faults):
                due = self._plan.jobs * (index + 1) // (len(faults) + 2)
                if not self._wait(lambda due=due: self._ledger.count_starts() >= due):
                    break
                strikes.append(pool.submit(self._strike, index, fault))
            self._wait(lambda: all(strike.done() for strike in strikes))
        for strike in strikes:
            strike.result()

    def _strike(self, index, fault):
        rng = random.Random(f"{self._plan.seed} {index}")
        for _ in range(_TRIES):
            began = time.time()
            if fault(self, rng):
                self._ledger.note("faults", kind=fault.__name__, began=began)
                time.sleep(rng.uniform(0.2, 0.5))
                return
            time.sleep(0.5)

    def _call_the_roll(self):
        """Give each worker a job that only it knows, and return those that don't run theirs."""
        since, names = time.time(), {worker.name for worker in self.workers}
        for name in names:
            self.query(f"INSERT INTO jobs (task) VALUES ('roll call of {name}')")

        def silent():
            answers = self._ledger.entries("answers")
            return sorted(names - {answer["name"] for answer in answers if answer["at"] > since})

        self._wait(lambda: not silent())
        return silent()

    def _send_a_burst(self):
        """Put the rate limit to idle workers, and return the jobs that they don't finish.

        Behind a backlog, jobs wait longer than the limit would have made them.
        """
        self._ledger.note("burst")
        self.query(
            f"INSERT INTO jobs (task) SELECT 'burst' FROM generate_series(1, {workload.BURST})"
        )
        unfinished = "SELECT task, status, id FROM jobs WHERE task = 'burst'"
        self._wait(lambda: not self.query(unfinished), every=0.25)
        return self.query(unfinished)

    def _wait(self, condition, every=0.02, revives=True):
        """Keep the processes going until `condition()`. False if the jobs stop moving first."""
        starts, moved_at = None, 0.0
        while not condition():
            for member in self.workers + self.producers if revives else ():
                member.revive()
            self._obstacles.keep_open()
            if starts != (starts := self._ledger.count_starts()):
                moved_at = time.monotonic()
            if time.monotonic() - moved_at > PATIENCE:
                return False
            time.sleep(every)
        return True
