"""Batch handlers that forward their jobs to a broker. A job is done once the broker has it."""

import random
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from sqlalchemy import BigInteger, select
from tenacity import wait_exponential

from sqla_queue import options as check
from sqla_queue.codec.failures import Failure
from sqla_queue.codec.notes import check_whole
from sqla_queue.codec.reader import without_notes
from sqla_queue.connections.retrying import brief
from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import AnySelect
from sqla_queue.db.keys import looks_up
from sqla_queue.db.sessions import connection_for
from sqla_queue.errors import ArgumentError, DefinitionError
from sqla_queue.events.broker import Broker, BrokerError, Message, SharedRefusal, Unavailable
from sqla_queue.events.sending import Report, Sender
from sqla_queue.handling.handler import ITEM, BatchHandler, Handler
from sqla_queue.handling.job import ClaimedJob
from sqla_queue.handling.transaction import JobTransaction
from sqla_queue.jobs.backoff import delay_after
from sqla_queue.jobs.headers import KEY_HEADER
from sqla_queue.loggers import get_logger
from sqla_queue.schema.columns import JobColumns, per_model

logger = get_logger("sqla_queue.events")

DEFAULT_SIZE = 1_000

_OUTAGE_BACKOFF = wait_exponential(multiplier=0.25, max=15)
_JITTER = 0.25
_AFTER_REFUSAL = 5.0
# A suspect may only have met a short outage, so its first retries come sooner.
_SUSPECT_BACKOFF = wait_exponential(multiplier=0.25, max=_AFTER_REFUSAL)
_LARGEST_ID = 2**63 - 1

_headers = msgspec.json.Decoder(dict[str, str]).decode
_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode

Parcel = tuple[ClaimedJob, Message]


class Relay:
    """Sends batches to a broker, and requeues the jobs that the broker does not take.

    A failure of the broker never uses up an attempt. Otherwise the job could become dead, and the
    next job with its key would overtake it.
    """

    def __init__(self, c: JobColumns, broker: Broker, size: int) -> None:
        if not isinstance(broker, Broker):
            raise DefinitionError(
                f"A relay needs a broker, such as RabbitMQ(url), not {type(broker).__name__}"
            )
        self.columns = c
        self.size = check.count(size, "size")
        self._broker = broker
        self._sender = Sender(broker)
        self._id_prefix = f"{c.table.fullname}:"
        self._lock = threading.Lock()
        self._failed_sends = 0
        self._resume_at = 0.0
        self._outage: Failure | None = None

    def message(
        self, job: ClaimedJob, name: str, key: str | None, body: bytes, headers: dict[str, str]
    ) -> Message:
        # PostgreSQL writes JSONB with spaces, which make a list up to half as large again.
        compact = msgspec.json.format(body, indent=-1)
        # Tenants' jobs have the same ids, and a consumer drops a message whose id it has seen.
        prefix = f"{job.schema}.{self.columns.table.name}:" if job.schema else self._id_prefix
        return Message(f"{prefix}{job.id}", name, key, compact, headers)

    def check(
        self, name: str, key: str | None, body: bytes, headers: Mapping[str, object] | None
    ) -> None:
        """Refuse what is being published, if the broker could never take it."""
        texts = {}
        for header, value in (headers or {}).items():
            if not isinstance(value, str):
                raise ArgumentError(
                    f"{name!r} cannot be relayed: an on_enqueue hook set header {header!r} to "
                    f"{value!r:.80}, which is not a string"
                )
            texts[str(header)] = value
        message = Message(f"{self._id_prefix}{_LARGEST_ID}", name, key, body, texts)
        try:
            self._broker.check_message(message)
        except BrokerError as error:
            raise ArgumentError(f"{name!r} cannot be relayed: {error}") from None

    def forward(self, parcels: list[Parcel]) -> None:
        is_paused = time.monotonic() < self._resume_at
        report = Report() if is_paused else self._sender.send([message for _, message in parcels])
        if report.was_reached:
            self._failed_sends = 0
        if report.outage:
            self._note_outage(report.outage)
        # The jobs wait out a pause in the queue, which frees their slots for other tasks.
        pause = max(0.0, self._resume_at - time.monotonic())
        refused = []
        for job, message in parcels:
            if message.id not in report.answers:
                wait = max(pause, self._suspect_wait(message)) + random.uniform(0, _JITTER)
                job.postpone(wait, self._outage if is_paused or report.outage else None)
            elif (refusal := report.answers[message.id]) is not None:
                failure = _failure(refusal)
                job.postpone(max(pause, self._suspect_wait(message) or _AFTER_REFUSAL), failure)
                refused.append(f"{message.id}: {failure.message}")
        if refused:
            logger.warning("Messages to send again: %d (%s)", len(refused), refused[0])

    def _suspect_wait(self, message: Message) -> float:
        failures = self._sender.failures_alone(message)
        return failures and delay_after(_SUSPECT_BACKOFF, failures, BrokerError())

    def _note_outage(self, error: Exception) -> None:
        with self._lock:
            if (now := time.monotonic()) >= self._resume_at:
                self._outage = _failure(error)
                self._failed_sends += 1
                pause = delay_after(_OUTAGE_BACKOFF, self._failed_sends, error)
                self._resume_at = now + pause
                logger.warning("Relaying pauses for %g s: %s", pause, self._outage.message)


class _Relaying(BatchHandler):
    """Passes payloads on as the text that they are, without rebuilding the objects in them."""

    # Each message carries its own headers, so one batch may serve several tenants.
    mixes_tenants = True

    def __init__(self, relay: Relay, name: str) -> None:
        super().__init__(relay.forward, name, {"max_attempts": check.MAX_COUNT})
        self.batch_size = relay.size
        self._relay = relay


class TopicRelay(_Relaying):
    loads_instances = False

    def __init__(self, relay: Relay, name: str, topic: str) -> None:
        super().__init__(relay, name)
        self._topic = topic

    def check_event(self, payload: bytes, key: str | None, headers: dict[str, str] | None) -> None:
        # A mapped instance is not in the payload yet, as only a flush gives it a key.
        self._relay.check(self._topic, key, bytes(_fields(payload).get(ITEM, b"null")), headers)

    def arguments(
        self, jobs: Sequence[ClaimedJob], transaction: JobTransaction | None
    ) -> dict[str, Any]:
        parcels = []
        for job in jobs:
            headers = _headers(job.headers or "{}")
            key, body = headers.pop(KEY_HEADER, None), bytes(_fields(job.payload)[ITEM])
            message = self._relay.message(job, self._topic, key, body, headers)
            parcels.append((job, message))
        return {"parcels": parcels}


class TaskRelay(_Relaying):
    """Works a task's jobs in the place of its function."""

    # It loads no instances, but this gives `arguments()` a session to read serial keys with.
    loads_instances = True

    def __init__(self, relay: Relay, replaced: Handler) -> None:
        super().__init__(relay, replaced.name)
        self.limit = replaced.limit

    def check_enqueue(self, payload: bytes, headers: dict[str, str] | None) -> None:
        self._relay.check(self.name, None, without_notes(payload), headers)

    def arguments(
        self, jobs: Sequence[ClaimedJob], transaction: JobTransaction | None
    ) -> dict[str, Any]:
        assert transaction is not None
        session = transaction.sync_session
        c, ids = self._relay.columns, [job.key[0] for job in jobs]
        found = connection_for(session, c).execute(_serial_keys(c), {"relayed_id": ids})
        keys = {row.id: row.serial_key for row in found}
        # End the transaction, so that none stays open while the broker is slow.
        session.rollback()
        parcels = []
        for job_id, job in zip(ids, jobs, strict=True):
            headers = _headers(job.headers or "{}")
            check_whole(job.payload, self.name)
            key, body = keys.get(job_id), without_notes(job.payload.encode())
            parcels.append((job, self._relay.message(job, self.name, key, body, headers)))
        return {"parcels": parcels}


@per_model
def _serial_keys(c: JobColumns) -> AnySelect:
    relayed = unnest("relayed", {"id": BigInteger()})
    return select(c.id, c.serial_key).where(looks_up(c.id, relayed.c.id))


def _failure(error: Exception) -> Failure:
    kind = BrokerError if isinstance(error, SharedRefusal | Unavailable) else type(error)
    return Failure.of(f"{kind.__name__}: {brief(error)}")
