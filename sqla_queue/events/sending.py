"""Sending a batch, and telling a message that the broker refuses from a broker that is down.

An error for a whole batch may be caused by one message in it. The messages in doubt are then sent
one by one. Any that fails alone is a suspect, and is kept out of later batches until it is taken.
"""

import socket
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from sqla_queue.db.narrowing import narrow
from sqla_queue.events.broker import Broker, Message, SharedRefusal, Unavailable
from sqla_queue.handling.failures import causes

MOST_ERRORS_IN_A_ROW = 20
"""When this many lone messages make `send()` raise, the broker is taken to be down."""

_MOST_SUSPECTS = 100_000
_NETWORK_ERRORS = (ConnectionError, TimeoutError, socket.gaierror)


@dataclass
class Report:
    answers: dict[str, Exception | None] = field(default_factory=dict)
    """By id, `None` for a stored message or else its refusal. Those left out were not judged."""
    outage: Exception | None = None
    was_reached: bool = False
    errors_in_a_row: int = 0


class _GiveUp(Exception):
    """Ends the sending of one batch."""


class Sender:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._lock = threading.Lock()
        self._suspects: dict[str, int] = {}

    def failures_alone(self, message: Message) -> int:
        """How often a suspect has failed on its own, or 0 for any other message."""
        return self._suspects.get(message.id, 0)

    def send(self, messages: Sequence[Message]) -> Report:
        report = Report()
        usual: list[Message] = []
        suspects: list[Message] = []
        for message in messages:
            (suspects if message.id in self._suspects else usual).append(message)
        # Suspects that have failed least go first, so that hopeless ones cannot starve the rest.
        parts = [usual, *([each] for each in sorted(suspects, key=self.failures_alone))]
        try:
            for part in parts:
                narrow(part, partial(self._send_part, report), _is_refusal, is_atomic=False)
        except _GiveUp:
            pass
        return report

    def _send_part(self, report: Report, part: list[Message]) -> None:
        if not (part := [each for each in part if each.id not in report.answers]):
            return
        try:
            answers = _ask(self._broker, part)
        except Unavailable as error:
            report.outage = error
            raise _GiveUp from None
        except Exception as error:
            if len(part) == 1:
                self._raised_alone(report, part[0], error)
            raise
        report.errors_in_a_row = 0
        doubt = None
        for message, answer in zip(part, answers, strict=True):
            if isinstance(answer, Unavailable):
                report.outage = answer
            elif isinstance(answer, SharedRefusal) and len(part) > 1:
                doubt = answer
            else:
                report.answers[message.id], report.was_reached = answer, True
                if answer is not None or self._suspects:
                    self._remember(message, is_suspect=isinstance(answer, SharedRefusal))
        if report.outage:
            raise _GiveUp
        if doubt:
            raise doubt

    def _raised_alone(self, report: Report, message: Message, error: Exception) -> None:
        is_news = not self.failures_alone(message)
        self._remember(message, is_suspect=True)
        report.answers[message.id] = error
        report.errors_in_a_row += 1
        is_network = any(isinstance(cause, _NETWORK_ERRORS) for cause in causes(error))
        if is_network or report.errors_in_a_row >= MOST_ERRORS_IN_A_ROW:
            # A suspect that fails again says nothing about the broker, and must not pause others.
            report.outage = error if is_news else None
            raise _GiveUp

    def _remember(self, message: Message, *, is_suspect: bool) -> None:
        with self._lock:
            failures = self._suspects.pop(message.id, 0)
            if is_suspect:
                self._suspects[message.id] = failures + 1
            if len(self._suspects) > _MOST_SUSPECTS:  # some are cancelled, or sent by other workers
                del self._suspects[next(iter(self._suspects))]


def _ask(broker: Broker, messages: list[Message]) -> list[Exception | None]:
    answers = broker.send(messages)
    listed = list(answers) if hasattr(answers, "__iter__") else []
    if len(listed) != len(messages):
        raise Unavailable(
            f"{type(broker).__name__}.send() must return a list with None or an exception for each "
            f"message. Given {len(messages)}, it returned {answers!r:.80}"
        )
    return listed


def _is_refusal(error: Exception) -> bool:
    return not isinstance(error, _GiveUp)
