"""The faults. Each takes the run and a seeded generator, and returns whether it struck."""

import random
import signal
import time
from concurrent.futures import wait
from contextlib import contextmanager

import psycopg

from sqla_queue.testing.postgres import PostgresUnavailable
from tests.chaos.proxy import CLAIM, COMMIT
from tests.chaos.workload import LEASE

_TRAP_PATIENCE = 3
_LOOKS = 50
_COMPLETION = "finished AS"
_HANDLER, _COMMITTER = "handler", "committer"  # in their connections' application_name


def kill_worker(run, rng):
    return _kill(run.workers, rng)


def kill_producer(run, rng):
    return _kill(run.producers, rng)


def kill_supervised_process(run, rng):
    with _one_of(run.workers, rng) as worker:
        if children := worker.children():
            rng.choice(children).kill()
        return children


def freeze_worker(run, rng):
    with _one_of(run.workers, rng) as worker:
        worker.signal_all(signal.SIGSTOP)
        time.sleep(_past_the_lease(rng))
        worker.signal_all(signal.SIGCONT)
        return worker.process.poll() is None


def crash_server(run, rng):
    with run.server_in_use:
        run.server.stop("immediate")
        time.sleep(rng.uniform(0, 2))
        run.server.start()
        run.server_returned()
    return True


def terminate_backends(run, rng):
    try:
        return run.query(
            "SELECT pg_terminate_backend(pid) FROM (SELECT pid FROM pg_stat_activity "
            "WHERE backend_type = 'client backend' AND pid <> pg_backend_pid() "
            f"ORDER BY state = 'idle' LIMIT {rng.choice([3, 10, 1000])}) AS busiest"
        )
    except (psycopg.OperationalError, PostgresUnavailable):
        return False


def cut_connections(run, rng):
    with _one_of(run.workers + run.producers, rng) as member:
        return member.route.cut()


def refuse_connections(run, rng):
    with _one_of(run.workers, rng) as worker:
        struck = worker.route.refuse()
        time.sleep(rng.uniform(0.5, 1.5) * LEASE)
        worker.route.restore()
        return struck


def stall_connections(run, rng):
    """They stay half-open. Worse than a network would, the proxy even answers keepalives."""
    with _one_of(run.workers, rng) as worker:
        struck = worker.route.stall(new_too=rng.random() < 0.5)
        time.sleep(_past_the_lease(rng))
        worker.route.restore()
        return struck


def lose_handler_commit_reply(run, rng):
    return _lose_reply(run.workers, rng, COMMIT, after=_COMPLETION, client=_HANDLER)


def lose_shared_commit_reply(run, rng):
    return _lose_reply(run.workers, rng, COMMIT, after=_COMPLETION, client=_COMMITTER)


def lose_producer_commit_reply(run, rng):
    return _lose_reply(run.producers, rng, COMMIT)


def lose_claim_reply(run, rng):
    return _lose_reply(run.workers, rng, CLAIM)


def cut_off_host(run, rng):
    with _one_of(run.workers, rng) as worker:
        worker.route.unplug()
        time.sleep(_past_the_lease(rng))
        worker.route.restore()
    return True


def cut_off_handler_until_the_end(run, rng):
    return _cut_off_before_commit(run, rng, _HANDLER)


def cut_off_committer_until_the_end(run, rng):
    return _cut_off_before_commit(run, rng, _COMMITTER)


def _cut_off_before_commit(run, rng, client):
    """At the worst moment: the client has completed a job, locking it, and has yet to commit."""
    with _one_of(run.workers, rng) as worker:
        for _ in range(_LOOKS):
            worker.signal_all(signal.SIGSTOP)
            caught = run.query(
                f"SELECT pid FROM pg_stat_activity WHERE client_addr = '{worker.route.address}' "
                f"AND state = 'idle in transaction' AND query LIKE '%{_COMPLETION}%' "
                f"AND application_name LIKE '%{client}%'"
            )
            if caught:
                worker.route.unplug()
            worker.signal_all(signal.SIGCONT)
            if caught:
                return True
            time.sleep(rng.uniform(0, 0.05))
    return False


def promote_standby(run, rng):
    with run.server_in_use:
        run.server.stop("immediate")
        run.server = run.standby
        # Clients meet the standby while it is still read-only.
        for member in run.workers + run.producers:
            member.route.redirect(run.server.url)
        time.sleep(rng.uniform(1, 2))
        run.query("SELECT pg_promote()")
        run.server_returned()
    return True


_MIX = {
    kill_worker: 3,
    kill_producer: 1,
    freeze_worker: 3,
    crash_server: 1,
    terminate_backends: 2,
    cut_connections: 2,
    refuse_connections: 1,
    stall_connections: 2,
    lose_handler_commit_reply: 2,
    lose_shared_commit_reply: 2,
    lose_producer_commit_reply: 1,
    lose_claim_reply: 2,
}
KINDS = list(_MIX)


def mixed(count, seed):
    """A shuffled list of faults. It has every kind, if it is long enough."""
    deck = KINDS + [fault for fault, share in _MIX.items() for _ in range(share - 1)]
    faults = [deck[index % len(deck)] for index in range(count)]
    random.Random(seed).shuffle(faults)
    return faults


def _kill(members, rng):
    with _one_of(members, rng) as member:
        was_alive = member.process.poll() is None
        member.kill()
        member.start()
        return was_alive


def _lose_reply(members, rng, pattern, **conditions):
    with _one_of(members, rng) as member:
        struck, _ = wait([member.route.lose_reply(pattern, **conditions)], _TRAP_PATIENCE)
        member.route.restore()
        return struck


def _past_the_lease(rng):
    return rng.uniform(1.5, 2) * LEASE


@contextmanager
def _one_of(members, rng):
    shuffled = rng.sample(members, len(members))
    member = next((each for each in shuffled if not each.in_use.locked()), shuffled[0])
    with member.in_use:
        yield member
