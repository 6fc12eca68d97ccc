"""A worker's options."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self, TypedDict

from sqlalchemy import URL, exc, make_url

from sqla_queue import options as check
from sqla_queue.db import tenancy
from sqla_queue.durations import Duration
from sqla_queue.errors import ArgumentError
from sqla_queue.jobs.claim import process_name

DEFAULT_CONCURRENCY = 10
DEFAULT_LEASE = 30
DEFAULT_GRACE = 25
DEFAULT_PAYLOAD_BUDGET = 128 * 2**20
SHORTEST_LEASE = 0.1


class WorkerOptions(TypedDict, total=False):
    queues: str | Iterable[str]
    """The named queues to work. All by default."""
    schemas: str | Iterable[str]
    """For a queue with `schemas=`, the only ones to serve. All by default."""
    concurrency: int
    """The most jobs in flight. A batch counts as one."""
    lease: Duration
    """How long after a worker's death its jobs are run again."""
    grace: Duration
    """How long running jobs get to finish when the worker stops."""
    payload_budget: int
    """The bytes of payload in flight at which the worker stops claiming."""
    burst: bool
    """Stop once nothing is due or running."""
    name: str
    """What `claimed_by` shows. It must differ from every other live worker's."""
    listen_url: str | URL
    """Where to LISTEN for new jobs, if the engine leads to a pooler: PostgreSQL itself."""


@dataclass(frozen=True)
class WorkerSettings:
    queues: tuple[str, ...]
    concurrency: int
    lease: float
    grace: float
    burst: bool
    name: str
    listen_url: URL | None = None
    payload_budget: int = DEFAULT_PAYLOAD_BUDGET
    schemas: frozenset[str] = frozenset()

    @classmethod
    def of(cls, options: WorkerOptions) -> Self:
        check.known(options, WorkerOptions, "worker")
        queues = options.get("queues") or ()
        queues = [queues] if isinstance(queues, str) else queues
        lease = check.seconds(options.get("lease", DEFAULT_LEASE), "lease")
        if lease < SHORTEST_LEASE:
            raise ArgumentError(f"lease must be at least {SHORTEST_LEASE} seconds, not {lease:g}")
        name = options.get("name") or f"{process_name()}:{secrets.token_hex(2)}"
        return cls(
            queues=tuple(check.name(queue, "queue") for queue in queues),
            concurrency=check.count(options.get("concurrency", DEFAULT_CONCURRENCY), "concurrency"),
            lease=lease,
            grace=check.seconds(options.get("grace", DEFAULT_GRACE), "grace"),
            burst=options.get("burst", False),
            name=check.name(name, "name"),
            listen_url=_listen_url(options.get("listen_url")),
            payload_budget=_payload_budget(options.get("payload_budget", DEFAULT_PAYLOAD_BUDGET)),
            schemas=frozenset(tenancy.checked(options.get("schemas", ()), "schemas")),
        )


def _payload_budget(given: object) -> int:
    if type(given) is not int or given < 1:
        raise ArgumentError(f"payload_budget takes bytes, such as 256 * 2**20, not {given!r:.80}")
    return given


def _listen_url(given: str | URL | None) -> URL | None:
    if not given:
        return None
    try:
        url = make_url(given.strip() if isinstance(given, str) else given)
    except (exc.ArgumentError, ValueError):
        # The error's text may show the password, so it is not chained to ours.
        url = None
    if url is None or url.get_backend_name().lower() not in ("postgresql", "postgres"):
        raise ArgumentError("listen_url must look like postgresql://user:password@host/database")
    # asyncpg's URLs have parameters of their own, such as ssl=, which psycopg would refuse.
    driver = "asyncpg" if url.drivername.lower().endswith("+asyncpg") else "psycopg"
    return url.set(drivername=f"postgresql+{driver}")
