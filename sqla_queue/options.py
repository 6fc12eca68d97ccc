"""Checks of the options that tasks, enqueues and claims share."""

import hashlib
from collections.abc import Mapping
from datetime import datetime
from uuid import UUID

from sqla_queue.codec import jsonb
from sqla_queue.durations import Duration, to_seconds
from sqla_queue.errors import ArgumentError

FlowKey = str | int | UUID | tuple[str | int | UUID, ...]
"""What `unique=` and `serial=` take."""

MAX_NAME_LENGTH = 200
MAX_PRIORITY = 32_767
MAX_COUNT = 2**31 - 1

# What a job's row holds while it names no queue or priority. No option can have these values.
NO_QUEUE = ""
NO_PRIORITY = -MAX_PRIORITY - 1

# What Celery and Dramatiq call our options, and what to write here.
_OTHER_SPELLINGS = {
    ("max_retries", "retries", "retry_kwargs"): "max_attempts=, which counts the first attempt too",
    ("autoretry_for", "retry_for", "retry_when"): "retry_on=(SomeError, ...)",
    ("dont_autoretry_for", "throws"): "retry_on= for the errors to retry, or raise Abort",
    ("default_retry_delay", "retry_backoff", "retry_backoff_max", "retry_jitter"): "backoff=",
    ("min_backoff", "max_backoff"): "backoff=",
    ("time_limit", "soft_time_limit"): "timeout=, in seconds",
    ("on_failure", "link_error", "on_retry_exhausted"): "@task.on_dead",
    ("max_age", "expiration", "expires_at", "ttl"): "expires=, in seconds",
    ("routing_key", "queue_name"): "queue=",
    ("actor_name",): "name=",
    ("alias", "old_name", "old_names"): "aliases=[...]",
    ("debounce_key", "unique_on", "task_id"): "unique=, a key or a function of the arguments",
    ("debounce_min_threshold", "debounce_wait"): "debounce=",
    ("debounce_max_threshold", "max_wait"): "debounce_max=",
    ("countdown",): "delay=",
    ("eta",): "run_at=",
}


def known(given: Mapping[str, object], options: type, kind: str) -> None:
    """Refuse keyword arguments that the `options` TypedDict doesn't have."""
    for unknown in given.keys() - options.__annotations__.keys():
        names = ", ".join(options.__annotations__)
        ours = (fix for theirs, fix in _OTHER_SPELLINGS.items() if unknown in theirs)
        advice = "".join(f"Use {fix}. " for fix in ours if _applies(fix, options))
        raise ArgumentError(f"Unknown {kind} option {unknown!r}. {advice}The options are {names}")


def _applies(fix: str, options: type) -> bool:
    option, names_one, _ = fix.partition("=")
    return not names_one or option in options.__annotations__


def name(value: object, option: str) -> str:
    if not (isinstance(value, str) and 0 < len(value) <= MAX_NAME_LENGTH and value.isprintable()):
        raise ArgumentError(
            f"{option} must be 1 to {MAX_NAME_LENGTH} printable characters, not {value!r:.80}"
        )
    if value != value.strip() or value == "*":
        raise ArgumentError(f"{option} cannot be '*', or start or end with a space: {value!r}")
    return str.__str__(value)


def priority(value: object) -> int:
    return _whole_number(value, "priority", -MAX_PRIORITY, MAX_PRIORITY)


def count(value: object, option: str) -> int:
    return _whole_number(value, option, 1, MAX_COUNT)


def flag(value: object, option: str) -> bool:
    if not isinstance(value, bool):
        raise ArgumentError(f"{option} must be True or False, not {value!r:.80}")
    return value


def seconds(value: Duration, option: str, *, positive: bool = False) -> float:
    try:
        return to_seconds(value, option, positive=positive)
    except (TypeError, ValueError) as error:
        raise ArgumentError(str(error)) from None


def delay(duration: Duration | None, run_at: datetime | None) -> float | None:
    """Check when a job is to run, and return its delay in seconds."""
    if run_at is None:
        return None if duration is None else seconds(duration, "delay")
    if duration is not None:
        raise ArgumentError("Give delay or run_at, not both")
    if not isinstance(run_at, datetime) or run_at.utcoffset() is None:
        raise ArgumentError(
            f"run_at must be a datetime with a time zone, such as datetime.now(UTC), not {run_at!r}"
        )
    return None


def flow_key(value: object, option: str) -> str:
    parts = value if isinstance(value, tuple) else (value,)
    if not all(isinstance(part, str | int | UUID) and not isinstance(part, bool) for part in parts):
        raise ArgumentError(
            f"{option} must be a string, an int, a UUID or a tuple of those, not {value!r:.80}. "
            "If it is the id of an object that has not been saved yet, call session.flush() first"
        )
    key = repr([str(part) for part in parts]) if isinstance(value, tuple) else str(value)
    if not jsonb.is_storable_text(key):
        raise ArgumentError(f"{option} holds a NUL or a lone surrogate, which PostgreSQL rejects")
    # A long key is hashed, because an index entry has a size limit.
    return key if len(key) <= MAX_NAME_LENGTH else hashlib.sha256(key.encode()).hexdigest()


def _whole_number(value: object, option: str, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise ArgumentError(f"{option} must be an int from {least:,} to {most:,}, not {value!r}")
    return int(value)
