"""The two mixins.

Their annotations stand under `TYPE_CHECKING`, because a dataclass base would otherwise want to
make fields of them.
"""

from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, ClassVar

from sqlalchemy import (
    BigInteger,
    Boolean,
    DateTime,
    Identity,
    Integer,
    Interval,
    SmallInteger,
    Text,
    false,
    text,
)
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.orm import Mapped, MappedColumn, Mapper, mapped_column

from sqla_queue.durations import Duration
from sqla_queue.options import NO_PRIORITY, NO_QUEUE
from sqla_queue.schema.columns import JobColumns, RowColumns
from sqla_queue.schema.install import install


def _time(*, now: bool = False) -> MappedColumn[Any]:
    default = text("statement_timestamp()") if now else None
    return mapped_column(DateTime(timezone=True), nullable=not now, server_default=default)


def _required(type_: Any, default: Any) -> MappedColumn[Any]:
    return mapped_column(type_, nullable=False, server_default=default)


def _json() -> MappedColumn[Any]:
    return mapped_column(JSONB(none_as_null=True))


class JobMixin:
    """Makes a model the live table of a `JobQueue`, and adds its companions to the MetaData."""

    __keep_history__: ClassVar[Duration | bool] = timedelta(days=7)
    """How long finished jobs are kept: a duration, `True` for ever, or `False` for not at all."""

    if TYPE_CHECKING:
        id: Mapped[int]
        task: Mapped[str]
        payload: Mapped[dict[str, Any]]
        queue: Mapped[str]
        status: Mapped[str]
        priority: Mapped[int]
        attempts: Mapped[int]
        max_attempts: Mapped[int | None]
        enqueued_at: Mapped[datetime]
        run_at: Mapped[datetime]
        started_at: Mapped[datetime | None]
        finished_at: Mapped[datetime | None]
        claimed_by: Mapped[str | None]
        lease_expires_at: Mapped[datetime | None]
        result: Mapped[Any]
        last_error: Mapped[str | None]
        errors: Mapped[list[dict[str, Any]] | None]
        progress: Mapped[dict[str, Any] | None]
        headers: Mapped[dict[str, str] | None]
        unique_key: Mapped[str | None]
        serial_key: Mapped[str | None]
        expires_after: Mapped[timedelta | None]

    id = mapped_column(BigInteger, Identity(), primary_key=True, sort_order=-1)
    task = mapped_column(Text, nullable=False)
    payload = _required(JSONB, text("'{}'::jsonb"))
    queue = _required(Text, NO_QUEUE)
    status = _required(Text, "pending")
    priority = _required(SmallInteger, text(str(NO_PRIORITY)))
    attempts = _required(Integer, text("0"))
    max_attempts = mapped_column(Integer)
    enqueued_at = _time(now=True)
    run_at = _time(now=True)
    started_at = _time()
    finished_at = _time()
    claimed_by = mapped_column(Text)
    claim_token = mapped_column(BigInteger)
    lease_expires_at = _time()
    result = _json()
    last_error = mapped_column(Text)
    errors = _json()
    progress = _json()
    headers = _json()
    cancel_requested = _required(Boolean, false())
    lease_lapsed = _required(Boolean, false())
    isolated = _required(Boolean, false())
    lane_label = _required(Text, "")
    unique_key = mapped_column(Text)
    unique_until_finished = _required(Boolean, false())
    serial_key = mapped_column(Text)
    parents_left = mapped_column(Integer)
    watched = _required(Boolean, false())
    hooked_death_at = _time()
    expires_after = mapped_column(Interval)


class QueueMixin:
    """Makes any model a queue of its own rows. A row is in the queue once it is enqueued.

    Every column is nullable or has a constant default, so adding them rewrites no row.
    """

    if TYPE_CHECKING:
        queue_status: Mapped[str | None]
        queue_priority: Mapped[int]
        queue_attempts: Mapped[int]
        queue_max_attempts: Mapped[int | None]
        queue_enqueued_at: Mapped[datetime | None]
        queue_run_at: Mapped[datetime | None]
        queue_started_at: Mapped[datetime | None]
        queue_finished_at: Mapped[datetime | None]
        queue_claimed_by: Mapped[str | None]
        queue_lease_expires_at: Mapped[datetime | None]
        queue_result: Mapped[Any]
        queue_last_error: Mapped[str | None]
        queue_errors: Mapped[list[dict[str, Any]] | None]
        queue_progress: Mapped[dict[str, Any] | None]
        queue_headers: Mapped[dict[str, str] | None]

    queue_status = mapped_column(Text)
    queue_priority = _required(SmallInteger, text("0"))
    queue_attempts = _required(Integer, text("0"))
    queue_max_attempts = mapped_column(Integer)
    queue_enqueued_at = _time()
    queue_run_at = _time()
    queue_started_at = _time()
    queue_finished_at = _time()
    queue_claimed_by = mapped_column(Text)
    queue_claim_token = mapped_column(BigInteger)
    queue_lease_expires_at = _time()
    queue_result = _json()
    queue_last_error = mapped_column(Text)
    queue_errors = _json()
    queue_progress = _json()
    queue_headers = _json()
    queue_cancel_requested = _required(Boolean, false())
    queue_lease_lapsed = _required(Boolean, false())
    queue_isolated = _required(Boolean, false())
    queue_again = _required(Boolean, false())


def install_job_table(mapper: Mapper[Any], _: type) -> None:
    install(mapper, JobColumns, JobMixin)


def install_row_queue(mapper: Mapper[Any], _: type) -> None:
    install(mapper, RowColumns, QueueMixin)
