"""The steps that wait: for a time, for a message, or for children.

Each stores its row when it is first reached. If what it waits for has not come, it ends the run,
and the job is pending until then. A job that wakes too early only goes back to sleep.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import msgspec
from sqlalchemy.util import await_only

from sqla_queue import options as check
from sqla_queue.codec import hints, raised, results
from sqla_queue.codec.references import Reference
from sqla_queue.codec.results import ResultCodec, Unfit
from sqla_queue.durations import LONGEST, Duration
from sqla_queue.errors import ArgumentError, DefinitionError, JobFailed
from sqla_queue.handling.returned import NOT_KEPT
from sqla_queue.handling.steps import Steps, Suspended
from sqla_queue.jobs import children, messages
from sqla_queue.jobs.steps import Step
from sqla_queue.task import Enqueueable, add_job, add_jobs

T = TypeVar("T")

MOST_CHILDREN = 100_000

_SHORT_REPLAY = 100
_STAY_FOR_EACH_STEP = 100e-6
"""Waking replays every step so far, so a loop of short waits would take quadratic time. A job of
many steps therefore keeps its slot for about as long as ten replays take, before it sleeps."""
_FIRST_PAUSE = 0.001

Look = Callable[[], bool]
"""Finishes a step if what it waits for has come, and says whether it has."""


def sleep(steps: Steps, step: Step, duration: Duration) -> None:
    step.wakes_in = _seconds(steps, duration, "A sleep's duration")
    step = steps.begin(step)
    if not step.is_finished:
        _wait(steps, step, None)


def wait_for(steps: Steps, step: Step, type_: Any, timeout: Duration | None) -> Any:
    if timeout is not None:
        step.wakes_in = _seconds(steps, timeout, "timeout")
    codec = _codec(steps, step, lambda: type_)
    step = steps.begin(step)

    def look() -> bool:
        place = (steps.connection(), steps.columns, steps.job.id, step.name)
        if message := messages.first(*place, step.occurrence):
            messages.take(*place, message.id)
            step.result, step.message_id = results.wrapped(message.payload), message.id
        return message is not None

    if not step.is_finished:
        _wait(steps, step, look)
    return steps.outcome(step, codec)


def run(
    steps: Steps,
    step: Step,
    task: Enqueueable[...],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> Any:
    def start() -> list[int]:
        handle = add_job(steps.transaction.sync_session, task, args, kwargs)
        steps.transaction.sync_session.flush()
        assert handle.id is not None
        return [handle.id]

    return _with_children(steps, step, task, start)


def run_many(
    steps: Steps, step: Step, task: Enqueueable[...], calls: Iterable[Mapping[str, Any]]
) -> Any:
    def limited() -> Iterable[Mapping[str, Any]]:
        for count, call in enumerate(calls):
            if count == MOST_CHILDREN:
                raise ArgumentError(f"One ctx.map() takes at most {count:,} calls: use several")
            yield call

    return _with_children(
        steps, step, task, lambda: list(add_jobs(steps.transaction.sync_session, task, limited()))
    )


def _with_children(
    steps: Steps, step: Step, task: Enqueueable[...], start: Callable[[], list[int]]
) -> Any:
    c, job_id = steps.columns, steps.job.id
    _checked(steps, lambda: _check_child(steps, task))
    codec = _codec(steps, step, lambda: _result_type(task, is_many=step.kind == "map"))
    step = steps.begin(step)

    def look() -> bool:
        if step.children is None:
            ids = _checked(steps, start)
            step.children = msgspec.json.encode(ids).decode()
            if ids and children.add(steps.connection(), c, job_id, step.number, ids):
                steps.refuse(DefinitionError(_CIRCULAR.format(step.name)))
        ended = children.outcomes(steps.connection(), c, job_id, step.number)
        if ended is not None and _keep_outcomes(step, ended):
            children.forget(steps.connection(), c, job_id, step.number)
        return ended is not None

    if not step.is_finished:
        _wait(steps, step, look)
    return steps.outcome(step, codec)


_CIRCULAR = (
    "Step {!r} would wait for ever, as its child shares a serial key or a unique key with this "
    "job, or with one that waits for this job. Give the child another"
)


def _check_child(steps: Steps, task: Enqueueable[...]) -> None:
    c = steps.columns
    if not (isinstance(task, Enqueueable) and task._template.columns.table is c.table):
        raise ArgumentError(
            f"Cannot start {task!r:.80} as a child. Pass a task of the same queue, without "
            "calling it, or use ctx.step() for a plain function"
        )
    if not c.keeps_history:
        raise DefinitionError(
            "ctx.run() and ctx.map() learn from history how a child ended, so they need "
            f"{c.mapper.class_.__name__}.__keep_history__"
        )


def _result_type(task: Enqueueable[...], *, is_many: bool) -> Any:
    handler = task._resolved()._handler
    one = Any if handler.batch_size else results.return_type(handler.function)
    if Reference.from_annotation(one):
        raise Unfit(f"cannot be a row, as jobs keep only JSON. Have {handler.name!r} return its id")
    one = Any if one is hints.UNANNOTATED else one
    return list[one] if is_many else one  # type: ignore[valid-type]


def _keep_outcomes(step: Step, ended: list[children.Outcome]) -> bool:
    """Give the step its result or its error, and return whether all its children are done."""
    by_id = {each.id: each for each in ended}
    ids = msgspec.json.decode(step.children or "")
    outcomes = [by_id.get(each) or children.Outcome(each, "gone", None, None) for each in ids]
    if problems := [problem for each in outcomes if (problem := _problem(each))]:
        others = f" ({len(problems) - 1:,} more have failed)" if len(problems) > 1 else ""
        step.error = raised.encode(JobFailed(f"In step {step.name!r}, {problems[0]}{others}"))
        return False
    joined = ",".join(each.result or "null" for each in outcomes)
    step.result = results.wrapped(f"[{joined}]" if step.kind == "map" else joined)
    return True


def _problem(child: children.Outcome) -> str | None:
    if child.status != "done":
        return f"job {child.id} is {child.status}: {child.last_error or 'no error'}"
    if child.result and child.result.startswith(f'{{"{NOT_KEPT}"'):
        reason = msgspec.json.decode(child.result)[NOT_KEPT]
        return f"the result of job {child.id} was not kept. {reason}"
    return None


def _wait(steps: Steps, step: Step, look: Look | None) -> None:
    """Finish the step, or end the run."""
    transaction = steps.transaction
    steps.check_going_on()
    with steps.hooks(step), transaction.ending_on_error(), transaction.timeout.paused():
        if transaction.guards:  # an old snapshot would not show what has come since
            transaction.release_connection()
        stay = len(steps) * _STAY_FOR_EACH_STEP if len(steps) > _SHORT_REPLAY else 0.0
        stay_until, pause, is_written = time.monotonic() + stay, _FIRST_PAUSE, False
        while True:
            left = LONGEST if step.wakes_in is None else step.wakes_in
            left -= 0.0 if step.counted_from is None else time.monotonic() - step.counted_from
            # The time is read first, so that a message which came before the timeout is seen.
            has_come = look is not None and look()
            if has_come or left <= 0:
                break
            if is_written:
                transaction.release_connection()
            else:
                steps.commit(step)
                step.counted_from, is_written = step.counted_from or time.monotonic(), True
            may_stay = stay_until - time.monotonic()
            # In `drain()`, nothing else happens while a handler waits.
            if (pause if look else left) > may_stay or transaction.environment.sharing is None:
                raise Suspended(step.name, left, may_be_woken=look is not None)
            _pause(min(pause, left) if look else left, is_async=transaction.environment.is_async)
            pause *= 1.5
        if look and not has_come:
            step.error = raised.encode(TimeoutError(f"No message {step.name!r} came in time"))
        step.is_finished = True
        steps.commit(step)
        steps.session.reload()


def _pause(seconds: float, *, is_async: bool) -> None:
    if is_async:
        await_only(asyncio.sleep(seconds))
    else:
        time.sleep(seconds)


def _seconds(steps: Steps, duration: Duration, option: str) -> float:
    """`deadline - now` is negative in the run that wakes from it, and then nothing is left."""
    if isinstance(duration, timedelta):
        duration = max(duration, timedelta())
    elif isinstance(duration, int | float):
        duration = max(duration, 0)
    return _checked(steps, lambda: check.seconds(duration, option))


def _codec(steps: Steps, step: Step, type_of: Callable[[], Any]) -> ResultCodec:
    try:
        return results.codec_for(type_of(), steps.transaction.handler.max_payload_size)
    except Unfit as problem:
        steps.refuse(DefinitionError(f"The result of step {step.name!r} {problem}"))


def _checked(steps: Steps, call: Callable[[], T]) -> T:
    try:
        return call()
    except (ArgumentError, DefinitionError) as error:
        steps.refuse(error)
