"""Dead hooks: a job's death enqueues a job for each hook that wants to hear of it.

Whoever writes a death may lack the hook's code, so hooks are recorded in the registry (see
`declared_hooks.py`). The hook's job carries a copy of the dead job's row, which outlasts a retry or
a discard. The dead job's `hooked_death_at` then equals its `finished_at`, so no death counts twice.

A death that was written without its hooks, as by an older version, lacks that mark. Workers look
for such deaths, and so do `retry()` and `discard()` before they remove the evidence.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    Connection,
    Index,
    Text,
    UniqueConstraint,
    Update,
    and_,
    bindparam,
    cast,
    func,
    or_,
    select,
    true,
    tuple_,
)

from sqla_queue.codec.failures import Failure
from sqla_queue.codec.notes import fields
from sqla_queue.db.arrays import unnest
from sqla_queue.db.citus import hold_in_place
from sqla_queue.db.expressions import (
    NOW,
    AnySelect,
    Condition,
    constant,
    has_status,
    still_has_status,
    update_queue,
)
from sqla_queue.db.keys import looks_up
from sqla_queue.db.narrowing import narrow
from sqla_queue.db.savepoints import savepoint
from sqla_queue.db.sqlstate import is_refusal
from sqla_queue.db.transactions import in_transaction
from sqla_queue.jobs.declared_hooks import DeadHook, recorded
from sqla_queue.jobs.handles import JobHandle
from sqla_queue.jobs.insert import PAYLOAD, insert_plain
from sqla_queue.jobs.large_arguments import whole_payload
from sqla_queue.jobs.notify import announce_on
from sqla_queue.loggers import get_logger
from sqla_queue.schema import JobMixin
from sqla_queue.schema.columns import JobColumns, Key, QueueColumns, per_model
from sqla_queue.status import Status

logger = get_logger("sqla_queue.job")

DEAD_JOB = "$dead_job"
"""The key under which a hook's payload holds the dead job's row."""

_AT_A_TIME = 100  # a row may take a megabyte, and passes through this process
_SEARCH_BATCH = 1_000
_LONGEST_COMMIT = timedelta(minutes=10)
"""How long after its `finished_at` a death may still be committed, and be found by a `Search`."""

_Hooks = Mapping[DeadHook, datetime]
_DEATHS = unnest("deaths", {"id": BigInteger()})


def died(connection: Connection, c: QueueColumns, statuses: Mapping[Key, Status]) -> None:
    """Enqueue the hooks of those jobs that this transaction has just made dead."""
    ids = [key[0] for key, status in statuses.items() if status == Status.DEAD]
    if ids and c.as_jobs and (hooks := recorded(connection, c.as_jobs)):
        # These deaths are new to every hook, even if the clock has been set back.
        _enqueue(connection, c.as_jobs, hooks, ids, are_new=True)


def enqueue_missed(connection: Connection, c: QueueColumns, where: Sequence[Condition]) -> None:
    """Enqueue the hooks that are still owed for the dead jobs that match `where`."""
    if (jobs := c.as_jobs) and (hooks := recorded(connection, jobs)):
        with in_transaction(connection):
            missed = _missed(jobs, hooks).where(*where).with_for_update(of=c.table, key_share=True)
            _enqueue(connection, jobs, hooks, connection.scalars(missed).all())


class Search:
    """Finds missed deaths a batch at a time: at first all of them, and from then on recent ones."""

    def __init__(self, c: JobColumns) -> None:
        self._columns = c
        self._after: tuple[datetime, int] | None = None

    def step(self, connection: Connection) -> bool:
        """Enqueue the hooks of one batch in the caller's transaction, and say if there are more."""
        c = self._columns
        if not (hooks := recorded(connection, c)):
            return False
        after, now = self._after or (min(hooks.values()), 0), connection.scalar(select(NOW))
        batch = (
            _missed(c, hooks)
            .add_columns(c.finished_at)
            .where(c.finished_at >= after[0], tuple_(c.finished_at, c.id) > after)
            .order_by(c.finished_at, c.id)
            .limit(constant(_SEARCH_BATCH))
            .with_for_update(of=c.table, key_share=True, skip_locked=True)
        )
        missed = connection.execute(batch).all()
        _enqueue(connection, c, hooks, [job_id for job_id, _ in missed])
        has_more = len(missed) == _SEARCH_BATCH
        assert now
        self._after = (missed[-1][1], missed[-1][0]) if has_more else (now - _LONGEST_COMMIT, 0)
        return has_more


def _missed(c: JobColumns, hooks: _Hooks) -> AnySelect:
    wanted = (
        and_(true() if hook.tasks is None else c.task.in_(hook.tasks), c.finished_at >= since)
        for hook, since in hooks.items()
    )
    return select(c.id).where(has_status(c, "dead"), _is_unhooked(c), or_(*wanted))


def _is_unhooked(c: JobColumns) -> Condition:
    """The job of a hook has no hooks itself, so that they cannot loop."""
    is_hook = c.payload.has_key(constant(DEAD_JOB))
    return and_(c.hooked_death_at.is_distinct_from(c.finished_at), ~is_hook)


def _enqueue(
    connection: Connection,
    c: JobColumns,
    hooks: _Hooks,
    ids: Sequence[int],
    *,
    are_new: bool = False,
) -> None:
    def owed_for(dead: Mapping[Any, Any]) -> list[DeadHook]:
        task, died_at = dead[c.task], dead[c.finished_at]
        known = [hook for hook, since in hooks.items() if are_new or died_at >= since]
        return _once_each([hook for hook in known if hook.hears_of(task)], task)

    for start in range(0, len(ids), _AT_A_TIME):
        hold_in_place(connection, c.table)
        rows = connection.execute(_read(c), {"deaths_id": ids[start : start + _AT_A_TIME]})
        owed = [
            (dead[c.id], jobs)
            for dead in rows.mappings()
            if (jobs := [_job_of(c, hook, dead) for hook in owed_for(dead)])
        ]
        # A constraint or a trigger that rejects a hook's job must not keep the other from dying.
        for (job_id, _), error in narrow(owed, partial(_insert, connection, c), is_refusal):
            logger.error(
                "The dead hooks of job %s were refused, and will be tried again: %s",
                *(job_id, Failure.of(getattr(error, "orig", error)).message),
            )
    if ids:
        announce_on(connection, c)


def _once_each(hooks: Sequence[DeadHook], task: str) -> list[DeadHook]:
    """A hook that is named after its task stays recorded under both names for a day after a rename.

    The name that goes with the dead job's is kept, as any worker that could run that job knows it.
    """
    same = [hook for hook in hooks if hook.tasks and hook.name == f"{hook.tasks[0]}.on_dead"]
    same.sort(key=lambda hook: hook.name == f"{task}.on_dead")
    return [hook for hook in hooks if hook not in same[:-1]]


def _job_of(c: JobColumns, hook: DeadHook, dead: Mapping[Any, Any]) -> dict[str, Any]:
    return {column.key: dead[column] for column in _inherited(c)} | {
        "task": hook.name,
        "queue": hook.queue or dead[c.queue],
        "priority": dead[c.priority] if hook.priority is None else hook.priority,
        PAYLOAD: dead["_copy"],
    }


def _insert(
    connection: Connection, c: JobColumns, owed: list[tuple[int, list[dict[str, Any]]]]
) -> None:
    with savepoint(connection):
        rows = [(JobHandle(job["task"]), job) for _, jobs in owed for job in jobs]
        insert_plain(connection, c, rows)
        connection.execute(_mark(c), {"deaths_id": [job_id for job_id, _ in owed]})


@per_model
def _read(c: JobColumns) -> AnySelect:
    # A whole row goes by its table's name, which may also be a column's. An alias cannot be.
    whole = c.table.alias("_whole")
    payload = func.jsonb_build_object(constant(c.payload.name), whole_payload(c, whole))
    values = func.to_jsonb(whole.table_valued()).op("||")(payload)
    row = select(values).select_from(whole).where(looks_up(whole.c.id, c.id))
    copy = func.jsonb_build_object(constant(DEAD_JOB), row.correlate(c.table).scalar_subquery())
    return (
        select(c.id, c.task, c.queue, c.priority, c.finished_at, *_inherited(c))
        .add_columns(cast(copy, Text).label("_copy"))
        .where(looks_up(c.id, _DEATHS.c.id), still_has_status(c, "dead"), _is_unhooked(c))
        .with_for_update(of=c.table, key_share=True)
    )


@per_model
def _mark(c: JobColumns) -> Update:
    return update_queue(c, {c.hooked_death_at: c.finished_at}).where(looks_up(c.id, _DEATHS.c.id))


@per_model
def _inherited(c: JobColumns) -> list[Column[Any]]:
    """What a hook's job shares with the dead one, so that it runs for the same tenant.

    That is its headers and the model's own columns, except where two jobs must differ.
    """
    rules: list[Index | UniqueConstraint] = [each for each in c.table.indexes if each.unique]
    rules += [each for each in c.table.constraints if isinstance(each, UniqueConstraint)]
    distinct = {column.key for rule in rules for column in list(rule.columns)[-1:]}
    return [c.headers] + [
        column
        for column in c.table.columns
        if column.key not in vars(JobMixin).keys() | distinct
        and not (column.computed or column.identity)
    ]


@per_model
def copied_row(c: JobColumns) -> AnySelect:
    """Select the dead job's row, as the hook with the parameter `hook_id` carries it.

    The server rebuilds the row, so each column comes back as its own type.
    """
    hook = c.table.alias("_hook")
    row = func.jsonb_populate_record(hook.table_valued(), hook.c.payload[constant(DEAD_JOB)])
    copy = row.table_valued(*(Column(each.name, each.type) for each in c.table.columns))
    return (
        select(*(copy.c[each.name].label(each.key) for each in c.table.columns))
        .join_from(hook, copy, true())
        .where(hook.c.id == bindparam("hook_id"))
    )


def copied_payload(hook_payload: str) -> bytes:
    """The dead job's own payload, as the text that it is."""
    return bytes(fields(fields(hook_payload)[DEAD_JOB])["payload"])


def abridged(payload: Any) -> Any:
    """A hook's payload without the copied errors, which are long and may hold passwords."""
    if not (isinstance(payload, dict) and isinstance(dead := payload.get(DEAD_JOB), dict)):
        return payload
    return {DEAD_JOB: {name: dead.get(name) for name in ("id", "task", "payload")}}
