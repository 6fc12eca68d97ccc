"""OpenTelemetry spans that carry a trace from `enqueue` to the handler and its steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import msgspec

from sqla_queue.base_queue import BaseQueue
from sqla_queue.codec.failures import Failure
from sqla_queue.errors import Retry, Snooze
from sqla_queue.extras import needs_extra
from sqla_queue.handling.context import JobContext
from sqla_queue.handling.environment import current_transaction
from sqla_queue.handling.failures import CommitRefused
from sqla_queue.handling.job import ClaimedJob
from sqla_queue.handling.lost_updates import RowChanged
from sqla_queue.handling.steps import Suspended
from sqla_queue.monitoring.attempts import failed_or_dead, outcome
from sqla_queue.passwords import without_passwords

with needs_extra("opentelemetry"):
    from opentelemetry import context, propagate, trace

__all__ = ["instrument"]

SYSTEM = "sqla_queue"
_PAUSES = (Snooze, Suspended)
"""These end a run that has not failed."""


def instrument(*queues: BaseQueue, tracer_provider: trace.TracerProvider | None = None) -> None:
    """Call it in producers and workers alike. It uses the global provider unless given one."""
    tracer = trace.get_tracer(SYSTEM, tracer_provider=tracer_provider)
    for queue in queues:
        spans = _Spans(queue.table.fullname, tracer)
        if spans not in queue._definition.around:
            queue.around(spans)
            queue.on_enqueue(spans.create)
            queue._definition.around_step.append(spans.step)
            queue._definition.trace_headers.update(
                propagate.get_global_textmap().fields - {"baggage"}
            )


@dataclass(frozen=True)
class _Spans:
    table: str
    tracer: trace.Tracer = field(compare=False)

    def create(self, task: str, queue: str, headers: dict[str, str]) -> None:
        # Not "send": the job leaves only with the transaction's commit.
        attributes = self._attributes("create", task, queue)
        kind = trace.SpanKind.PRODUCER
        with self.tracer.start_as_current_span(f"create {queue}", kind=kind, attributes=attributes):
            propagate.inject(headers)

    @contextmanager
    def __call__(self, ctx: JobContext[Any]) -> Iterator[None]:
        origins = [propagate.extract(_headers(job)) for job in ctx._jobs]
        contexts = (trace.get_current_span(origin).get_span_context() for origin in origins)
        creators = {each.span_id: each for each in contexts if each.is_valid}
        attributes = self._attributes("process", ctx.task, ctx.queue)
        attributes |= _schema_of(ctx._jobs[0])
        if len(origins) == 1:
            attributes |= {
                "messaging.message.id": str(ctx.job_id),
                f"{SYSTEM}.attempt": ctx.attempt,
            }
        else:
            attributes["messaging.batch.message_count"] = len(origins)
        # A batch has many origins, so it starts a trace of its own and only links to them.
        origin = origins[0] if len(origins) == 1 else context.Context()
        links = [trace.Link(creator) for creator in creators.values()]
        kind = trace.SpanKind.CONSUMER
        span = self.tracer.start_span(f"process {ctx.queue}", origin, kind, attributes, links)
        token, raised = context.attach(trace.set_span_in_context(span, origin)), None
        try:
            yield
        except BaseException as error:
            raised = error
            raise
        finally:
            context.detach(token)
            _conclude(span, ctx, raised)
            span.end()

    @contextmanager
    def step(self, name: str, kind: str) -> Iterator[None]:
        attributes = {f"{SYSTEM}.step": name, f"{SYSTEM}.step.kind": kind}
        if transaction := current_transaction.get():
            attributes |= _schema_of(transaction.jobs[0])
        with self.tracer.start_as_current_span(
            kind if kind == "checkpoint" else f"{kind} {name}",
            attributes=attributes,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield
            except _PAUSES:
                span.set_attribute(f"{SYSTEM}.outcome", "snoozed")
                raise
            except BaseException as error:
                _mark_failed(span, error)
                raise

    def _attributes(self, operation: str, task: str, queue: str) -> dict[str, str | int]:
        return {
            "messaging.system": SYSTEM,
            "messaging.operation.name": operation,
            "messaging.operation.type": operation,
            "messaging.destination.name": queue,
            f"{SYSTEM}.table": self.table,
            f"{SYSTEM}.task": task,
        }


def _schema_of(job: ClaimedJob) -> dict[str, str]:
    return {} if job.schema is None else {f"{SYSTEM}.schema": job.schema}


def _conclude(span: trace.Span, ctx: JobContext[Any], error: BaseException | None) -> None:
    if not span.is_recording():
        return
    ended = outcomes(ctx, error)
    if len(ended) == 1:
        span.set_attribute(f"{SYSTEM}.outcome", next(iter(ended)))
    if error and not isinstance(error, _PAUSES) and ended != {"interrupted"}:
        _mark_failed(span, error)


def outcomes(ctx: JobContext[Any], error: BaseException | None) -> set[str]:
    """The span ends before the runner has judged an error, so this foretells what it will do."""
    jobs, transaction = ctx._jobs, ctx._transaction
    if error is None or any(job.is_stored for job in jobs):
        return {outcome(job) for job in jobs}
    if len(jobs) > 1 and not (ctx.timed_out or isinstance(error, Snooze | Retry | CommitRefused)):
        return set()  # its halves are run again
    if isinstance(error, RowChanged) or all(job.cancelled for job in jobs):
        return {"interrupted"}
    if isinstance(error, _PAUSES):
        return {"snoozed"}
    failure = TimeoutError() if ctx.timed_out else error
    is_fatal = transaction.retry_on.is_fatal(failure, transaction)
    return {"interrupted" if j.cancelled else failed_or_dead(j, is_fatal=is_fatal) for j in jobs}


def _mark_failed(span: trace.Span, error: BaseException) -> None:
    span.set_attribute("error.type", type(error).__qualname__)
    failure = Failure.of(error)
    message = without_passwords(failure.message)
    span.set_status(trace.StatusCode.ERROR, message)
    # Not record_exception(), which would send the text as it is.
    described = {
        "exception.type": type(error).__qualname__,
        "exception.message": message.partition(": ")[2],
        "exception.stacktrace": without_passwords(failure.traceback or ""),
    }
    span.add_event("exception", described)


def _headers(job: ClaimedJob) -> dict[str, str]:
    """Plain SQL may have put anything there, and that must not fail the job."""
    headers = msgspec.json.decode(job.headers or "{}")
    entries = headers.items() if isinstance(headers, dict) else ()
    return {name: value for name, value in entries if isinstance(value, str)}
