"""Ordinary signatures run, and one that cannot is reported when the worker starts."""

import importlib
import sys
from datetime import date
from decimal import Decimal
from functools import partial
from uuid import UUID

import pytest

from sqla_queue import ArgumentError, Context, DefinitionError

POSTPONED = """
from __future__ import annotations
from dataclasses import dataclass
from datetime import date
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import decimal
    from uuid import UUID
    from only_for_type_checkers import Unused

@dataclass
class Price:
    amount: decimal.Decimal

def remind(prefix, day: date):
    return f"{prefix} {day.year}"

def charge(customer: UUID, price: Price):
    return [customer.int, type(price.amount).__name__]

class Reminder:
    async def __call__(self, day: date):
        return day.year
"""

UNQUOTED = """
from typing import TYPE_CHECKING
from dataclasses import dataclass

if TYPE_CHECKING:
    from datetime import date
    from sqla_queue import Context

def define(jobs):
    global Later

    @jobs.task
    def early(ctx: Context, one: Later | None, more: list[Later], day: date):
        return [ctx.attempt, one.n, more[0].n, day.year]

    @dataclass
    class Later:
        n: int

    return early
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    def load(source):
        (tmp_path / "handlers.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module("handlers")

    yield load
    del sys.modules["handlers"]


def result(app, task, *args, **kwargs):
    job = app.enqueue(task, *args, **kwargs)
    app.work()
    return app.get(job).result


def test_partial_and_callable_object(app, module):
    handlers = module(POSTPONED)
    bound = app.jobs.task(name="bound")(partial(handlers.remind, "in"))
    instance = app.jobs.task(name="instance")(handlers.Reminder())
    assert result(app, bound, date(2027, 1, 1)) == "in 2027"
    assert result(app, instance, date(2027, 1, 1)) == 2027


def test_types_imported_for_type_checkers(app, module):
    handlers = module(POSTPONED)
    task = app.jobs.task(handlers.charge)
    assert result(app, task, UUID(int=7), handlers.Price(Decimal(1))) == [7, "Decimal"]


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")
def test_unquoted_forward_references(app, module):
    handlers = module(UNQUOTED)
    task = handlers.define(app.jobs)
    arguments = handlers.Later(2), [handlers.Later(3)], date(2027, 1, 1)
    assert result(app, task, *arguments) == [1, 2, 3, 2027]


def test_unresolvable_annotation_is_reported_when_the_worker_starts(app):
    @app.jobs.task
    def broken(ctx: Context, value: "Missing"): ...  # noqa: F821

    with pytest.raises(DefinitionError, match="'value' with a type that cannot be found"):
        app.work()


def test_keywords_follow_their_annotation(app):
    @app.jobs.task
    def book(**days: date):
        return {name: type(day).__name__ for name, day in days.items()}

    assert result(app, book, start=date(2027, 1, 1)) == {"start": "date"}
    with pytest.raises(ArgumentError, match=r"'start'.*does not fit"):
        app.enqueue(book, start=5)
    (older,) = app.sql(
        """INSERT INTO jobs (task, payload) VALUES ('book', '{"a": "soon"}') RETURNING id"""
    )
    app.work()
    assert app.get(older).result == {"a": "str"}
