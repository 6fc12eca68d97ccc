"""Handlers whose jobs each carry one event of a topic."""

from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any

from sqla_queue.handling.handler import ITEM, BatchHandler, Handler, HandlerOptions
from sqla_queue.handling.job import ClaimedJob
from sqla_queue.handling.transaction import JobTransaction


def event_parameter(annotation: Any) -> Parameter:
    """An event is stored like a batch's item, so one payload suits every kind of subscriber."""
    return Parameter(ITEM, Parameter.KEYWORD_ONLY, annotation=annotation)


class Subscriber(Handler):
    """Takes one event, decoded as the function's annotation says, or else as the topic's type."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        options: HandlerOptions,
        max_payload_size: int,
        event_type: Any,
    ) -> None:
        super().__init__(function, name, options, max_payload_size)
        self._event_type = event_type

    def bind(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Mapping[str, object]:
        return {ITEM: args[0]} if len(args) == 1 and not kwargs else kwargs

    def arguments(
        self, jobs: Sequence[ClaimedJob], transaction: JobTransaction | None
    ) -> dict[str, Any]:
        return {self._parameters[0].name: Handler.arguments(self, jobs, transaction)[ITEM]}

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if len(self._parameters) != 1:
            raise self._refusal("must take the event, after its optional context, and nothing else")

    def _resolved_parameters(self) -> list[Parameter]:
        return self._with_fallback(self._resolve(self._parameters[0]))

    def _with_fallback(self, annotation: Any) -> list[Parameter]:
        return [event_parameter(self._event_type if annotation is Parameter.empty else annotation)]


class BatchSubscriber(BatchHandler, Subscriber):
    """Takes a list of events."""

    def _resolved_parameters(self) -> list[Parameter]:
        return self._with_fallback(super()._resolved_parameters()[0].annotation)
