"""A function that works jobs, with what its signature and its options say."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from inspect import Parameter
from typing import Annotated, Any, TypedDict, get_args, get_origin

from sqlalchemy.orm import Mapper

from sqla_queue import options as check
from sqla_queue.codec import dispatch, hints, jsonb
from sqla_queue.codec.arguments import ArgumentCodec
from sqla_queue.codec.references import Locked, Reference, is_locked
from sqla_queue.codec.results import ReturnCodecs
from sqla_queue.durations import Duration
from sqla_queue.errors import ArgumentError, DefinitionError
from sqla_queue.handling.context import AsyncContext, Context
from sqla_queue.handling.job import ClaimedJob
from sqla_queue.handling.retry_on import ErrorClasses, RetryOn
from sqla_queue.handling.transaction import JobTransaction
from sqla_queue.jobs import expiry
from sqla_queue.jobs.backoff import DEFAULT_MAX_ATTEMPTS, Backoff, wait_strategy
from sqla_queue.jobs.limits import Limit

ITEM = "item"
"""The key under which a batch task's payload holds its item."""


class HandlerOptions(TypedDict, total=False):
    max_attempts: int
    backoff: Backoff
    """A fixed duration, or a tenacity wait strategy. Exponential by default."""
    retry_on: ErrorClasses
    """Any other exception makes the job dead at once. All are retried by default."""
    timeout: Duration
    expires: Duration | None
    """Cancel a job that has not started this long after it was enqueued."""
    commits: bool
    """Let the handler commit `ctx.session` itself. What it commits may repeat on a retry."""


class Handler:
    """The handler of a task whose jobs carry its keyword arguments."""

    batch_size: int | None = None
    limit: Limit | None = None
    aliases: tuple[str, ...] = ()
    """The task's former names."""
    mixes_tenants = False
    """Whether a batch may hold jobs that differ in their headers or their lanes."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        options: HandlerOptions,
        max_payload_size: int = jsonb.DEFAULT_MAX_SIZE,
    ) -> None:
        self.function = dispatch.taking_keywords(function)
        self.name = check.name(name, "name")
        self.max_attempts = check.count(
            options.get("max_attempts", DEFAULT_MAX_ATTEMPTS), "max_attempts"
        )
        self.backoff = wait_strategy(options.get("backoff"))
        self.retry_on = RetryOn(options.get("retry_on"))
        timeout = options.get("timeout")
        self.timeout = None if timeout is None else check.seconds(timeout, "timeout", positive=True)
        self.expires = expiry.checked(options.get("expires"))
        self.commits = options.get("commits")
        """Whether the handler may commit its session. `None` means that the queue's setting holds.
        """
        if self.commits is not None:
            check.flag(self.commits, "commits")
        self.max_payload_size = max_payload_size
        self.return_codecs = ReturnCodecs(max_payload_size)
        """For the functions of its steps."""
        body = hints.body_of(function)
        self.is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(body)
        if inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body):
            raise self._refusal("is a generator, whose body would never run; remove the yield")
        self._parameters = hints.parameters_of(function)
        self.takes_context = bool(self._parameters) and self._is_context(self._parameters[0])
        del self._parameters[: self.takes_context]
        self._check_parameters()

    @cached_property
    def codec(self) -> ArgumentCodec:
        """Made on first use, so that annotations may name classes that are defined later."""
        return ArgumentCodec(self.name, self._resolved_parameters(), self.max_payload_size)

    def check(self) -> None:
        """Resolve the annotations, so that a bad one stops a worker's start and not every job."""
        _ = self.loads_instances, self.needs_context  # whichever a subclass derives from them

    @cached_property
    def loads_instances(self) -> bool:
        return bool(self.codec.references)

    @cached_property
    def needs_context(self) -> bool:
        return bool(self.loads_instances or self.takes_context or self.timeout or self.batch_size)

    @property
    def requires_arguments(self) -> bool:
        named = (each for each in self._parameters if each.kind is not Parameter.VAR_KEYWORD)
        return any(each.default is Parameter.empty for each in named)

    def bind(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Mapping[str, object]:
        """What the payload holds for an enqueue with these arguments."""
        return self.codec.bind(args, kwargs)

    def arguments(
        self, jobs: Sequence[ClaimedJob], transaction: JobTransaction | None
    ) -> dict[str, Any]:
        """The function's keyword arguments. `transaction` is given if it loads instances."""
        arguments = self.codec.decode(jobs[0].payload)
        if transaction is not None:
            transaction.load([arguments], self.codec.references)
        return arguments

    def stored_keys(self, job: ClaimedJob) -> dict[str, Any]:
        """The keys of the job's row arguments, or nothing if its payload is wrong."""
        return self.codec.decode_keys(job.payload)

    def _is_context(self, first: Parameter) -> bool:
        if first.annotation is Parameter.empty:
            return first.name in ("ctx", "context")
        try:
            annotation = self._resolve(first)
        except DefinitionError:
            # The context's type may be imported for type checkers only, so go by its name.
            written = getattr(first.annotation, "__forward_arg__", first.annotation)
            named = str(written).strip("'\"").partition("[")[0].rpartition(".")[2]
            annotation = {"Context": Context, "AsyncContext": AsyncContext}.get(named)
        annotation = get_origin(annotation) or annotation
        right, wrong = (AsyncContext, Context) if self.is_async else (Context, AsyncContext)
        if annotation is wrong:
            kind = "async def" if self.is_async else "def"
            raise self._refusal(f"is declared with `{kind}`, so it takes {right.__name__}")
        return annotation is right

    def _check_parameters(self) -> None:
        for each in self._parameters:
            if each.kind in (Parameter.VAR_POSITIONAL, Parameter.POSITIONAL_ONLY):
                raise self._refusal(
                    f"cannot take {each.name!r} by position alone, as jobs store their arguments "
                    "by name; use an ordinary parameter"
                )
            if (get_origin(each.annotation) or each.annotation) in (Context, AsyncContext):
                raise self._refusal(f"must take its context {each.name!r} as the first parameter")

    def _resolved_parameters(self) -> list[Parameter]:
        return [
            each.replace(annotation=dispatch.widened(self.function, each.name, self._resolve(each)))
            for each in self._parameters
        ]

    def _resolve(self, parameter: Parameter) -> Any:
        if parameter.annotation is Parameter.empty:
            return Parameter.empty
        try:
            return hints.resolve(parameter.annotation, hints.globals_of(self.function))
        except (NameError, AttributeError, SyntaxError, TypeError) as error:
            raise self._refusal(
                f"annotates {parameter.name!r} with a type that cannot be found at run time "
                f"({error}); import or define it at the top level of the module"
            ) from None

    def _refusal(self, problem: str) -> DefinitionError:
        return DefinitionError(f"Handler {self.name!r} {problem}")


class BatchHandler(Handler):
    """Takes a list, with the item of each of several jobs."""

    def bind(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Mapping[str, object]:
        # Keyword arguments are the item's fields, unless the only one is the item itself.
        if not args:
            is_whole = not isinstance(kwargs, Mapping) or kwargs.keys() == {ITEM}
            return kwargs if is_whole else {ITEM: dict(kwargs)}
        if len(args) > 1 or kwargs:
            raise ArgumentError(f"Batch task {self.name!r} takes one item for each job")
        return {ITEM: args[0]}

    def arguments(
        self, jobs: Sequence[ClaimedJob], transaction: JobTransaction | None
    ) -> dict[str, Any]:
        calls = [self.codec.decode(job.payload) for job in jobs]
        if transaction is not None:
            transaction.load(calls, self.codec.references)
        return {self._parameters[0].name: [call[ITEM] for call in calls]}

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if len(self._parameters) != 1:
            raise self._refusal("must take one list of items, after its optional context")

    def _resolved_parameters(self) -> list[Parameter]:
        items = self._resolve(self._parameters[0])
        if get_origin(items) is Annotated and is_locked(items):  # Locked[list[Order]]
            items = list[Locked[get_args(get_args(items)[0])[0]]]  # type: ignore[misc]
        if items is not Parameter.empty and (get_origin(items) or items) not in (list, Sequence):
            raise self._refusal("must annotate its items as list[...]")
        item = get_args(items)[0] if get_args(items) else Parameter.empty
        return [Parameter(ITEM, Parameter.KEYWORD_ONLY, annotation=item)]


class RowHandler(Handler):
    """Takes the queued row itself."""

    loads_instances = True

    def __init__(
        self, function: Callable[..., Any], mapper: Mapper[Any], options: HandlerOptions
    ) -> None:
        super().__init__(function, mapper.class_.__name__, options)
        self._mapper = mapper

    def arguments(
        self, jobs: Sequence[ClaimedJob], transaction: JobTransaction | None
    ) -> dict[str, Any]:
        assert transaction is not None
        arguments = {self._parameters[0].name: jobs[0].key}
        transaction.load([arguments], self._references)
        return arguments

    def stored_keys(self, job: ClaimedJob) -> dict[str, Any]:
        return {self._parameters[0].name: job.key}

    @cached_property
    def _references(self) -> dict[str, Reference]:
        row = self._parameters[0]
        # The annotation matters only for `Locked`, so it may name a type that is not imported.
        try:
            locked = is_locked(self._resolve(row))
        except DefinitionError:
            locked = "Locked[" in str(row.annotation)
        return {row.name: Reference(self._mapper, locked=locked)}

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if len(self._parameters) != 1:
            raise self._refusal("must take the row, after its optional context, and nothing else")
