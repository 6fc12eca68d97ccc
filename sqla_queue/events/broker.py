"""What a relay asks of a message broker."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import msgspec

from sqla_queue.errors import QueueError

DEFAULT_TIMEOUT = 15.0


class Message(msgspec.Struct, frozen=True, gc=False):
    id: str
    """The same each time that this job is sent, so that consumers can drop repeats."""
    type: str
    """The topic's name, or the task's."""
    key: str | None
    """The event's key, or the job's serial key."""
    body: bytes
    """JSON: the event, or the task's arguments by name."""
    headers: dict[str, str]
    """What `on_enqueue` hooks attached."""


Destination = str | Callable[[Message], str] | None
"""A fixed name, a function that chooses one, or `None` for the message's type."""


class BrokerError(QueueError):
    """The broker could not be reached, or it did not take a message."""


class Unavailable(BrokerError):
    """The broker takes no messages at present, whatever they hold."""


class SharedRefusal(BrokerError):
    """The broker refused several messages together, perhaps because of only one of them."""


class Broker(ABC):
    """Subclass it to relay to another system. It is used from several threads at once."""

    @abstractmethod
    def send(self, messages: Sequence[Message]) -> Sequence[Exception | None]:
        """Wait until the broker has stored the messages, and return `None` for each that it has.

        Return an exception for one that it refused. Raise if it cannot be reached. If it raises
        for a batch, the relay tries the messages one by one, in case one of them is the cause.
        """

    def check_message(self, message: Message) -> None:  # noqa: B027
        """Raise `BrokerError` if the message could never be sent, so that it is not published.

        This runs in the publisher, and must do no I/O. The message's id is not its real one yet.
        """

    def close(self) -> None:  # noqa: B027
        """Let go of connections. The next `send()` makes new ones."""


def choose(destination: Destination, message: Message) -> str:
    if destination is None:
        return message.type
    return destination if isinstance(destination, str) else destination(message)


def raise_if_unavailable(answers: Sequence[Exception | None]) -> None:
    """End a `send()` in which the broker had nothing to say of any message."""
    if answers and isinstance(answers[0], Unavailable) and all(a is answers[0] for a in answers):
        raise answers[0]
