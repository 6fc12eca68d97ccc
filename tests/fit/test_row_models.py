"""Whatever a model may be, it can be a queue of rows."""

import enum
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import pytest
import sqlalchemy as sa
from sqlalchemy import ForeignKey, func, inspect, select, text
from sqlalchemy.orm import (
    DeclarativeBase,
    Mapped,
    MappedAsDataclass,
    column_property,
    declarative_base,
    mapped_column,
    relationship,
)

from sqla_queue import (
    Abort,
    ArgumentError,
    Context,
    DefinitionError,
    JobMixin,
    QueueMixin,
    QueueSession,
    RowQueue,
    claim_statement,
)


def exercise(engine, model, first, second, third):
    """Take three rows through the claim API, the management calls and a worker."""
    model.metadata.create_all(engine)
    queue, handled = RowQueue(model, engine), []

    @queue.handler(max_attempts=1)
    def handle(ctx: Context, row):
        handled.append((type(row), inspect(row).identity))

    with QueueSession(engine) as session:
        for row, priority in ((first, 2), (second, 1), (third, 0)):
            session.enqueue(row, priority=priority)
        session.commit()
        expected = [(type(row), inspect(row).identity) for row in (second, third)]
        assert len(session.scalars(claim_statement(model, limit=2)).all()) == 2
        session.rollback()

        claimed = session.claim(model, limit=2)
        assert list(map(id, claimed)) == [id(first), id(second)]
        session.commit()
        session.heartbeat(claimed)
        session.complete(first)
        session.fail(second, Abort("no"))
        assert queue.cancel(session, third) == 1
        statuses = [queue.get(session, row).status for row in (first, second, third)]
        assert statuses == ["done", "dead", "cancelled"]
        assert queue.retry(session, queue.get(session, second).id) == 1
        session.enqueue(third)
        session.commit()
        queue.worker(burst=True, concurrency=1).run()
        assert handled == expected
        assert queue.counts(session)["done"] == 3


class Colour(enum.Enum):
    RED, GREEN, BLUE = "rgb"


class Reversed(sa.TypeDecorator):
    impl = sa.String
    cache_ok = True

    def process_bind_param(self, value, dialect):
        return value and value[::-1]

    process_result_value = process_bind_param


class Code(sa.TypeDecorator):
    """An integer in the database, and text in Python."""

    impl = sa.Integer
    cache_ok = True

    def process_bind_param(self, value, dialect):
        return value and int(value[1:])

    def process_result_value(self, value, dialect):
        return value and f"#{value}"


UUIDS = [UUID(int=n) for n in (1, 2, 3)]
ODD_TEXT = ['"a,{b}\\', "NULL", "None 'é%s"]
KEYS = {
    "bigint": (sa.BigInteger, [2**62, -1, 0]),
    "uuid": (sa.Uuid, UUIDS),
    "uuid as text": (sa.Uuid(as_uuid=False), list(map(str, UUIDS))),
    "uuid as char": (sa.Uuid(native_uuid=False), UUIDS),
    "text": (sa.Text, ODD_TEXT),
    "varchar": (sa.String(20, collation="C"), ODD_TEXT),
    "char": (sa.CHAR(2), ["de", "fr", "it"]),
    "enum": (sa.Enum(Colour), list(Colour)),
    "enum as text": (sa.Enum(Colour, native_enum=False), list(Colour)),
    "decorated text": (Reversed, ["ab", "cd", "ef"]),
    "decorated int": (Code, ["#1", "#2", "#3"]),
    "date": (sa.Date, [date(2030, 1, n) for n in (1, 2, 3)]),
    "time": (sa.DateTime(timezone=True), [datetime(2030, 1, n, tzinfo=UTC) for n in (1, 2, 3)]),
    "numeric": (sa.Numeric(5, 2), [Decimal("1.50"), Decimal("2.25"), Decimal("3.00")]),
    "bytes": (sa.LargeBinary, [b"\x00", b"\\", b"\xff"]),
}


@pytest.mark.parametrize(("type_", "values"), KEYS.values(), ids=KEYS)
def test_any_type_of_key(engine, Base, type_, values):
    class Row(QueueMixin, Base):
        __tablename__ = "things"
        key = mapped_column("position", type_, primary_key=True, autoincrement=False)

    exercise(engine, Row, *(Row(key=value) for value in values))


def test_a_key_of_several_columns_in_a_partitioned_table(engine, Base):
    class Row(QueueMixin, Base):
        __tablename__ = "things"
        __table_args__ = ({"postgresql_partition_by": "LIST (region)"},)
        region: Mapped[str] = mapped_column(primary_key=True)
        number: Mapped[int] = mapped_column(primary_key=True)

    Base.metadata.create_all(engine)
    with engine.begin() as connection:
        for region in ("eu", "us"):
            ddl = f"CREATE TABLE {region} PARTITION OF things FOR VALUES IN ('{region}')"
            connection.execute(text(ddl))
    keys = [("eu", 1), ("eu", 2), ("us", 1)]
    exercise(engine, Row, *(Row(region=region, number=number) for region, number in keys))


def test_a_name_that_is_too_long_for_the_key_matches_no_other_row(engine, Base):
    class Row(QueueMixin, Base):
        __tablename__ = "things"
        code = mapped_column(sa.String(2), primary_key=True)

    Base.metadata.create_all(engine)
    with QueueSession(engine) as session:
        session.enqueue(Row(code="de"))
        with pytest.raises(ArgumentError, match="'denmark' cannot be the code"):
            RowQueue(Row, engine).cancel(session, "denmark")


def test_the_models_own_columns_and_table_args_are_left_alone(engine, Base):
    class Row(QueueMixin, Base):
        __tablename__ = "things"
        __table_args__ = (sa.Index("by_status", "status"), sa.CheckConstraint("priority = 'high'"))
        id: Mapped[int] = mapped_column(primary_key=True)
        status: Mapped[str] = mapped_column(default="draft")
        priority: Mapped[str] = mapped_column(default="high")
        run_at: Mapped[int | None]
        key0: Mapped[int | None]
        restored: Mapped[int | None]
        worker_name: Mapped[str | None]
        changed_at: Mapped[datetime | None] = mapped_column(onupdate=func.now())
        edits: Mapped[int] = mapped_column(default=0, onupdate=lambda: 1)
        version: Mapped[int] = mapped_column()
        shout = column_property(func.upper(status))
        __mapper_args__ = {"version_id_col": version}  # noqa: RUF012

    exercise(engine, Row, Row(), Row(), Row())
    assert {"by_status", "things_queue_claim"} < {index.name for index in Row.__table__.indexes}
    with engine.connect() as connection:
        own = select(Row.status, Row.worker_name, Row.changed_at, Row.edits, Row.version)
        assert connection.execute(own.distinct()).all() == [("draft", None, None, 0, 1)]


@pytest.mark.parametrize("lazy", ["joined", "selectin", "subquery", "raise"])
def test_relationships_load_as_they_are_declared(engine, Base, lazy):
    class Row(QueueMixin, Base):
        __tablename__ = "things"
        id: Mapped[int] = mapped_column(primary_key=True)
        parts = relationship("Part", lazy=lazy, cascade="all")

    class Part(Base):
        __tablename__ = "parts"
        id: Mapped[int] = mapped_column(primary_key=True)
        row_id: Mapped[int] = mapped_column(ForeignKey("things.id"))

    Base.metadata.create_all(engine)
    with QueueSession(engine) as session:
        for _ in range(3):
            session.enqueue(Row(parts=[Part(), Part()]))
        session.flush()
        session.expunge_all()
        claimed = session.claim(Row, limit=2)
        sizes = [len(vars(row).get("parts", ())) for row in claimed]
        assert sizes == ([0, 0] if lazy == "raise" else [2, 2])
        assert len(session.claim(Row, limit=2)) == 1


def family(Base, *, joined, queue_on):
    class Message(*[QueueMixin] * (queue_on == "base"), Base):
        __tablename__ = "messages"
        id: Mapped[int] = mapped_column(primary_key=True)
        kind: Mapped[str]
        __mapper_args__ = {"polymorphic_on": "kind", "polymorphic_identity": "any"}  # noqa: RUF012

    class Sms(*[QueueMixin] * (queue_on == "subclass"), Message):
        if joined:
            __tablename__ = "sms"
            sms_id: Mapped[int] = mapped_column(ForeignKey("messages.id"), primary_key=True)
        phone: Mapped[str | None]
        __mapper_args__ = {"polymorphic_identity": "sms"}  # noqa: RUF012

    return Message, Sms


@pytest.mark.parametrize("joined", [False, True], ids=["single", "joined"])
class TestInheritance:
    def test_the_base_is_a_queue_of_all_its_kinds(self, engine, Base, joined):
        Message, Sms = family(Base, joined=joined, queue_on="base")
        exercise(engine, Message, Sms(), Message(), Sms())

    @pytest.mark.parametrize("queue_on", ["base", "subclass"])
    def test_a_subclass_is_a_queue(self, engine, Base, joined, queue_on):
        _, Sms = family(Base, joined=joined, queue_on=queue_on)
        exercise(engine, Sms, Sms(), Sms(), Sms())

    def test_a_subclass_takes_only_its_own_rows(self, engine, Base, joined):
        Message, Sms = family(Base, joined=joined, queue_on="base")
        Base.metadata.create_all(engine)
        texts = RowQueue(Sms, engine)
        texts.handler(lambda sms: sms.phone)
        with QueueSession(engine) as session:
            other, *own = rows = [Message(), Sms(phone="1"), Sms(phone="2"), Sms(phone="3")]
            for row in rows:
                session.enqueue(row)
            assert session.claim(Sms, limit=9, where=Sms.phone == "2") == [own[1]]
            session.complete(own[1])
            assert texts.cancel(session, where=Sms.phone == "3") == 1
            assert texts.get(session, other.id) is None
            assert texts.cancel(session, other.id) == 0
            session.commit()
            texts.worker(burst=True).run()
            assert [row.queue_status for row in rows] == ["pending", "done", "done", "cancelled"]


def test_dataclass_models(engine):
    class Base(MappedAsDataclass, DeclarativeBase):
        pass

    class Row(QueueMixin, Base):
        __tablename__ = "things"
        id: Mapped[int] = mapped_column(primary_key=True, init=False)
        name: Mapped[str]

    exercise(engine, Row, Row("a"), Row("a"), Row("a"))


def test_the_legacy_base_with_the_mixin_last(engine):
    class Row(declarative_base(), QueueMixin):
        __tablename__ = "things"
        id = sa.Column(sa.Integer, primary_key=True)

    exercise(engine, Row, Row(), Row(), Row())


@pytest.mark.parametrize("name", ["select", 'A "b".it\'s 100% :x', "ü" * 31, "claims", "lanes"])
def test_long_and_odd_names_under_a_naming_convention(engine, name):
    class Base(DeclarativeBase):
        metadata = sa.MetaData(
            naming_convention={"ix": "ix_%(column_0_label)s", "ck": "ck_%(constraint_name)s"}
        )

    class Row(QueueMixin, Base):
        __tablename__ = name
        id: Mapped[int] = mapped_column("The Id", primary_key=True)

    exercise(engine, Row, Row(), Row(), Row())


@pytest.mark.parametrize(("declared", "real"), [("Mail", "Mail"), (None, "one"), ("any", "two")])
def test_schemas_declared_or_translated(engine, Base, declared, real):
    class Row(QueueMixin, Base):
        __tablename__ = "things"
        __table_args__ = ({"schema": declared},)
        id: Mapped[int] = mapped_column(primary_key=True)

    with engine.begin() as connection:
        connection.execute(text(f'CREATE SCHEMA "{real}"'))
    if declared != real:
        engine = engine.execution_options(schema_translate_map={declared: real})
    exercise(engine, Row, Row(), Row(), Row())
    assert inspect(engine).get_table_names("public") == []


def test_models_that_cannot_work_are_refused_with_the_fix(Base):
    with pytest.raises(DefinitionError, match="Rename your own"):

        class Clash(QueueMixin, Base):
            __tablename__ = "clash"
            id: Mapped[int] = mapped_column(primary_key=True)
            queue_status = mapped_column(sa.Integer)

    with pytest.raises(DefinitionError, match="keep one"):

        class Both(JobMixin, QueueMixin, Base):
            __tablename__ = "both"
