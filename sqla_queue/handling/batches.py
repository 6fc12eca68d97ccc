"""Keeping tenants apart in batches. Hooks see only a batch's first job, and act for all of it."""

from collections.abc import Collection, Sequence

import msgspec

from sqla_queue.handling.job import ClaimedJob
from sqla_queue.jobs.headers import KEY_HEADER, TICK_HEADER


def by_tenant(jobs: Sequence[ClaimedJob], trace_headers: Collection[str]) -> list[list[ClaimedJob]]:
    """Group jobs that agree on their lane and on the application's own headers, in order."""
    ours = {KEY_HEADER, TICK_HEADER, *trace_headers}
    tenants = {text: _without(ours, text) for text in {job.headers for job in jobs}}
    groups: dict[object, list[ClaimedJob]] = {}
    for job in jobs:
        groups.setdefault((job.lane, tenants[job.headers]), []).append(job)
    return list(groups.values())


def _without(names: Collection[str], encoded: str | None) -> bytes:
    headers = msgspec.json.decode(encoded or "{}")
    if isinstance(headers, dict):  # plain SQL may have put anything there
        headers = {name: value for name, value in headers.items() if name not in names}
    return msgspec.json.encode(headers)
