"""Keys and columns of every usual type, given as text, on models of other shapes."""

import enum
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import ClassVar
from uuid import UUID

import pytest
from sqlalchemy import DateTime, ForeignKey
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from sqla_queue import ArgumentError, QueueMixin, RowQueue
from sqla_queue.queries import depths, sampling
from sqla_queue.queries.parsing import key_as_text, key_from_text
from sqla_queue.schema import columns_of

TOKEN = UUID("0f8fad5b-d9cb-469f-a165-70867728950e")


class Base(DeclarativeBase):
    pass


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


class Parcel(QueueMixin, Base):
    __tablename__ = "Parcels %"
    depot: Mapped[str] = mapped_column(primary_key=True)
    token: Mapped[UUID] = mapped_column(primary_key=True)
    size: Mapped[Size | None]
    is_fragile: Mapped[bool | None] = mapped_column("fragile")
    price: Mapped[Decimal | None]
    day: Mapped[date | None]
    sent_at: Mapped[datetime | None] = mapped_column(DateTime(timezone=True))
    labels: Mapped[dict | None] = mapped_column(JSONB)


class Notice(QueueMixin, Base):
    __tablename__ = "notices"
    __mapper_args__: ClassVar = {"polymorphic_on": "kind", "polymorphic_identity": "notice"}
    id: Mapped[int] = mapped_column(primary_key=True)
    kind: Mapped[str]


class Letter(Notice):
    __tablename__ = "letters"
    __mapper_args__: ClassVar = {"polymorphic_identity": "letter"}
    id: Mapped[int] = mapped_column(ForeignKey("notices.id"), primary_key=True)


@pytest.fixture
def session(app):
    Base.metadata.create_all(app.engine)
    with app.Session() as session:
        yield session


@pytest.fixture
def parcels(app, session):
    details = {"size": Size.LARGE, "is_fragile": True, "price": Decimal("1.10"), "labels": {"a": 1}}
    times = {"day": date(2030, 1, 31), "sent_at": datetime(2030, 1, 31, 9, tzinfo=UTC)}
    session.enqueue(Parcel(depot="a, (north)", token=TOKEN, **details, **times))
    session.enqueue(Parcel(depot="b", token=UUID(int=1)))
    session.commit()
    return RowQueue(Parcel, app.engine)


def test_text_is_read_as_the_columns_type(parcels, session):
    for name, typed in [
        *(("token", TOKEN.hex.upper()), ("size", "large"), ("size", "l"), ("price", "1.1")),
        *(("fragile", "Yes"), ("is_fragile", "true"), ("labels", '{"a": 1}')),
        *(("day", "2030-01-31"), ("sent_at", "2030-01-31 10:00+01:00")),
    ]:
        found = parcels.find(session, columns={name: typed})
        assert [job.id for job in found] == [("a, (north)", TOKEN)], name


def test_text_that_does_not_fit_is_refused_before_the_server_sees_it(parcels, session):
    for name in ("token", "size", "fragile", "price", "day", "sent_at", "labels"):
        with pytest.raises(ArgumentError, match=name):
            parcels.find(session, columns={name: "01/02/2030"})


def test_composite_keys_survive_as_text(parcels, session):
    first = parcels.find(session, limit=1)
    second = parcels.find(session, limit=1, cursor=first.next_cursor)
    assert first.next_cursor.endswith(f"b,{UUID(int=1)}")
    assert second.next_cursor is None
    [job] = second
    assert key_from_text(columns_of(parcels.model), key_as_text(job.id)) == job.id
    assert parcels.cancel(session, parcels.ids(session, status="due")) == 2


def test_a_subclass_sees_only_its_own_rows(app, session, monkeypatch):
    for row in [*(Letter() for _ in range(40)), *(Notice() for _ in range(200))]:
        session.enqueue(row)
    session.commit()
    letters = RowQueue(Letter, app.engine)
    assert letters.counts(session)["pending"] == len(letters.find(session).jobs) == 40
    assert letters.activity(session).buckets[-1].done == len(letters.dead_letters(session)) == 0
    monkeypatch.setattr(depths, "EXACT_UP_TO", 10)
    monkeypatch.setattr(sampling, "SAMPLED_BLOCKS", 2)
    assert "pending" in letters.counts(session).estimated
