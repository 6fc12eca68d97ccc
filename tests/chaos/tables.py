"""The application's tables. No constraint stops anything from being written twice."""

from sqlalchemy import BigInteger, Double, text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from sqla_queue import JobMixin, QueueMixin


class Base(DeclarativeBase):
    type_annotation_map = {int: BigInteger, float: Double}  # noqa: RUF012


class Job(JobMixin, Base):
    __tablename__ = "jobs"
    tenant_id: Mapped[int | None]


class Parcel(QueueMixin, Base):
    __tablename__ = "parcels"
    number: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)


class Receipt(Base):
    """Written by each producer transaction. It settles whether one with no reply committed."""

    __tablename__ = "receipts"
    transaction: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    unique_key: Mapped[int] = mapped_column(index=True)


class Tally(Base):
    """A hot row. Each increment commits together with a receipt or an effect."""

    __tablename__ = "tallies"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    total: Mapped[int]


class Effect(Base):
    """Written through `ctx.session`, so there is one for each run that was accepted."""

    __tablename__ = "effects"
    id: Mapped[int] = mapped_column(primary_key=True)
    kind: Mapped[str]
    number: Mapped[int]
    started: Mapped[float]
    written: Mapped[float] = mapped_column(
        server_default=text("date_part('epoch', clock_timestamp())")
    )
    writer: Mapped[str] = mapped_column(server_default=text("current_setting('application_name')"))
    """Tells a shared commit from a job's own transaction."""
    key: Mapped[int | None]
    seen: Mapped[int | None]
    """For a unique job, the requests that it could see. For an item, the size of its batch."""
