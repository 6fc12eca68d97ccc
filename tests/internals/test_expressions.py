"""Each test fails when SQLAlchemy changes a private name that a function here relies on."""

import pytest
from sqlalchemy import Column, Integer, MetaData, Table, create_engine, event, select
from sqlalchemy.dialects import postgresql
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column
from sqlalchemy.orm.attributes import instance_state

from sqla_queue.internals import expressions as internals

metadata = MetaData()
apples, pears = (Table(name, metadata, Column("id", Integer)) for name in ("apples", "pears"))


@pytest.fixture
def Note():
    class Base(DeclarativeBase):
        pass

    class Note(Base):
        __tablename__ = "notes"
        id: Mapped[int] = mapped_column(primary_key=True)

    return Note


def test_a_table_expression_is_cached_by_its_table():
    first, again, other = (
        internals.shape_of(internals.TableExpression(table)) for table in (apples, apples, pears)
    )
    assert first is not None
    assert first == again != other


def test_a_system_column_belongs_to_its_table():
    statement = select(internals.system_column(apples, "ctid"))
    assert str(statement).split() == ["SELECT", "apples.ctid", "FROM", "apples"]


def test_a_shape_ignores_values_and_lists_their_parameters():
    shape, parameters = internals.shape_of(apples.c.id == 1)
    assert [each.value for each in parameters] == [1]
    assert shape == internals.shape_of(apples.c.id == 2)[0]
    assert shape != internals.shape_of(apples.c.id > 1)[0]


def test_a_renamed_list_keeps_its_operator():
    original = apples.c.id.not_in([]).right
    copy = internals.renamed(original, "fixed")
    assert (copy.key, copy.value, copy.expanding) == ("fixed", [], True)
    assert copy.expand_op is original.expand_op is not None


def test_expanding_parameters_are_noticed():
    conditions = (apples.c.id.in_([1]), apples.c.id == 1)
    compiled = (each.compile(dialect=postgresql.dialect()) for each in conditions)
    assert list(map(internals.has_expanding_parameters, compiled)) == [True, False]


def test_a_statement_prints_as_postgresql():
    statement = select(apples).with_for_update(skip_locked=True)
    internals.print_as_postgresql(statement)
    assert "SKIP LOCKED" in str(statement)


def test_a_load_event_knows_the_executed_statement(Note):
    engine, seen, statement = create_engine("sqlite://"), [], select(Note)
    Note.metadata.create_all(engine)
    event.listen(Note, "load", lambda _, it: seen.append(internals.executed_statement(it)))
    with Session(engine) as session:
        session.execute(Note.__table__.insert())
        session.scalars(statement).all()
    engine.dispose()
    assert seen == [statement]


def test_loaded_values_leave_out_the_state(Note):
    note = Note(id=1)
    assert internals.loaded_values(instance_state(note)) == {"id": 1}
