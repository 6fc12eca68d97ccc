"""Batch handlers that forward their jobs to a broker. A job is done once the broker has it."""

import random
import threading
import time
from collections.abc import Sequence
from typing import Any

import msgspec
from sqlalchemy import BigInteger, select
from tenacity import wait_exponential

from sqla_queue import options as check
from sqla_queue.codec.failures import Failure
from sqla_queue.codec.reader import without_notes
from sqla_queue.connections.retrying import brief
from sqla_queue.db.arrays import unnest
from sqla_queue.db.expressions import AnySelect
from sqla_queue.db.keys import looks_up
from sqla_queue.db.sessions import connection_for
from sqla_queue.errors import DefinitionError
from sqla_queue.events.broker import Broker, Message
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
        self._lock = threading.Lock()
        self._failed_sends = 0
        self._resume_at = 0.0
        self._outage: Failure | None = None

    def forward(self, parcels: list[Parcel]) -> None:
        if time.monotonic() >= self._resume_at:
            try:
                refusals = self._broker.send([message for _, message in parcels])
            except Exception as error:
                self._note_outage(error)
            else:
                self._failed_sends = 0
                self._note_refusals(parcels, refusals)
                return
        # The jobs wait out the pause in the queue, which frees their slots for other tasks.
        wait = max(0.0, self._resume_at - time.monotonic()) + random.uniform(0, _JITTER)
        for job, _ in parcels:
            job.postpone(wait, self._outage)

    def _note_outage(self, error: Exception) -> None:
        with self._lock:
            if (now := time.monotonic()) >= self._resume_at:
                self._outage = _failure(error)
                self._failed_sends += 1
                pause = delay_after(_OUTAGE_BACKOFF, self._failed_sends, error)
                self._resume_at = now + pause
                logger.warning("Relaying pauses for %g s: %s", pause, self._outage.message)

    def _note_refusals(self, parcels: list[Parcel], refusals: Sequence[Exception | None]) -> None:
        failures = []
        for (job, _), refusal in zip(parcels, refusals, strict=True):
            if refusal is not None:
                failures.append(_failure(refusal))
                job.postpone(_AFTER_REFUSAL, failures[-1])
        if failures:
            logger.warning("Messages to send again: %d (%s)", len(failures), failures[0].message)


class _Relaying(BatchHandler):
    """Passes payloads on as the text that they are, without rebuilding the objects in them."""

    # Each message carries its own headers, so one batch may serve several tenants.
    mixes_tenants = True

    def __init__(self, relay: Relay, name: str) -> None:
        super().__init__(relay.forward, name, {"max_attempts": check.MAX_COUNT})
        self.batch_size = relay.size
        self._columns = relay.columns
        self._id_prefix = f"{relay.columns.table.fullname}:"


class TopicRelay(_Relaying):
    loads_instances = False

    def __init__(self, relay: Relay, name: str, topic: str) -> None:
        super().__init__(relay, name)
        self._topic = topic

    def arguments(
        self, jobs: Sequence[ClaimedJob], transaction: JobTransaction | None
    ) -> dict[str, Any]:
        parcels = []
        for job in jobs:
            headers = _headers(job.headers or "{}")
            key, body = headers.pop(KEY_HEADER, None), bytes(_fields(job.payload)[ITEM])
            message = Message(f"{self._id_prefix}{job.key[0]}", self._topic, key, body, headers)
            parcels.append((job, message))
        return {"parcels": parcels}


class TaskRelay(_Relaying):
    """Works a task's jobs in the place of its function."""

    # It loads no instances, but this gives `arguments()` a session to read serial keys with.
    loads_instances = True

    def __init__(self, relay: Relay, replaced: Handler) -> None:
        super().__init__(relay, replaced.name)
        self.limit = replaced.limit

    def arguments(
        self, jobs: Sequence[ClaimedJob], transaction: JobTransaction | None
    ) -> dict[str, Any]:
        assert transaction is not None
        session = transaction.sync_session
        c, ids = self._columns, [job.key[0] for job in jobs]
        found = connection_for(session, c).execute(_serial_keys(c), {"relayed_id": ids})
        keys = {row.id: row.serial_key for row in found}
        # End the transaction, so that none stays open while the broker is slow.
        session.rollback()
        parcels = []
        for job_id, job in zip(ids, jobs, strict=True):
            headers = _headers(job.headers or "{}")
            name, body = f"{self._id_prefix}{job_id}", without_notes(job.payload.encode())
            parcels.append((job, Message(name, self.name, keys.get(job_id), body, headers)))
        return {"parcels": parcels}


@per_model
def _serial_keys(c: JobColumns) -> AnySelect:
    relayed = unnest("relayed", {"id": BigInteger()})
    return select(c.id, c.serial_key).where(looks_up(c.id, relayed.c.id))


def _failure(error: Exception) -> Failure:
    return Failure.of(f"{type(error).__name__}: {brief(error)}")
