"""Arguments are checked at the call, and come back as they were given."""

import enum
import inspect
import math
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID, uuid4

import msgspec
import pydantic
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sqla_queue import ArgumentError, AsyncContext, Context, DefinitionError, JobQueue
from tests.support.app import Job, Order
from tests.support.tasks import sent_both_ways, task_taking


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Point:
    x: float
    at: datetime


@dataclass
class Upload:
    name: str
    body: bytes = b""


class Line(msgspec.Struct):
    points: list[Point]


class Customer(pydantic.BaseModel, strict=True):
    id: UUID
    full_name: str = pydantic.Field(alias="fullName")


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


NOW = datetime.now(UTC)


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def test_values_are_rebuilt_from_annotations(app):
    cases = [
        (UUID, uuid4()),
        (datetime, NOW),
        (date, NOW.date()),
        (timedelta, timedelta(days=1, microseconds=5)),
        (Decimal, Decimal("0.10")),
        (Colour, Colour.RED),
        (bytes, b"\x00\xff"),
        (list[Upload], [Upload("a", b"\xff"), Upload("b")]),
        (dict[bytes, set[bytes | int]], {b"key": {b"a", 1, b"b", 2}}),
        (Path, Path("a/b")),
        (float, 1e300),
        (int, 2**80),
        (str, "\\u0000 is only text, as is null ☃"),
        (tuple[int, str], (1, "a")),
        (set[int], {1, 2}),
        (dict[int, Decimal], {1: Decimal(2)}),
        (Line, Line([Point(1.5, NOW)])),
        (list[Customer] | None, [Customer(id=uuid4(), fullName="Ada")]),
        (None, {"plain": [1, None]}),
    ]
    seen = sent_both_ways(app, cases)
    expected = [value for _, value in cases for _ in range(2)]
    assert seen == expected
    assert list(map(type, seen)) == list(map(type, expected))


def test_fields_may_be_given_as_a_dict(app):
    seen = []
    task = task_taking(app, list[Upload], seen)
    app.enqueue(task, ({"body": b"b", "name": "a"}, {"name": "c"}))
    app.work()
    assert seen == [[Upload("a", b"b"), Upload("c")]]


def test_arguments_are_snapshotted_at_the_call(app):
    seen, items = [], [1]
    with app.Session.begin() as session:
        session.enqueue(task_taking(app, list[int], seen), items)
        items.append(2)
    app.work()
    assert seen == [[1]]


def test_defaults_keywords_and_rows(app):
    @app.jobs.task
    def mixed(
        task: str, orders: list[Order], *, queue: Order | None = None, n: int = 3, **rest: int
    ):
        return [task, [order.id for order in orders], queue, n, rest]

    with app.Session.begin() as session:
        session.add_all(orders := [Order(id=5), Order(id=4)])
        handles = [
            session.enqueue(mixed, task="t", orders=orders, priority=1),
            session.enqueue(mixed, "u", [], queue=None, n=4),
        ]
    app.work()
    assert [app.get(handle).result for handle in handles] == [
        ["t", [5, 4], None, 3, {"priority": 1}],
        ["u", [], None, 4, {}],
    ]


def test_task_is_still_a_function(app):
    @app.jobs.task
    def double(ctx: Context, number: int) -> int:
        """Twice as much."""
        return 2 * number

    for task in (double, double.using(priority=1)):
        assert (task(None, 4), task.__wrapped__(None, 5)) == (8, 10)
        assert (task.__name__, task.__doc__) == ("double", "Twice as much.")
        assert list(inspect.signature(task).parameters) == ["ctx", "number"]
        assert [name for name in dir(task) if not name.startswith("_")] == [
            "name",
            "on_dead",
            "queue",
            "using",
        ]


REFUSED = [
    (int, "7", "Expected `int`, got `str`"),
    (int, Order().id, "pass the object itself, or call session.flush"),
    (int, Order(), "Order is not supported"),
    (Literal["a"], "b", "Invalid enum value"),
    (Point, {"x": 1}, "missing required field `at`"),
    (Customer, {"id": 1}, "validation error"),
    (Login, Login(password="secret"), "changes on its way"),
    (str, b"hello", "is bytes"),
    (bytes | None, "test", "is str"),
    (str | int, bytearray(b"hello"), "is bytearray"),
    (Annotated[str, msgspec.Meta(title="Name")], b"hello", "is bytes"),
    (Path, b"hello", "is bytes"),
    (list[str], ["a", b"b"], "holds bytes"),
    (list[bytes], [b"a", "test"], "holds str"),
    (set[str], {b"a"}, "holds bytes"),
    (dict, {"a": [{"b": b"c"}]}, "holds bytes"),
    (dict[str, int], {b"key": 1}, "holds bytes"),
    (dict[str, str], {1: b"a"}, "holds bytes"),
    (Upload, Upload(name=b"a"), "holds bytes"),
    (Upload | None, {"body": "test", "name": "a"}, "holds str"),
    (Any, b"hello", "holds bytes"),
    (object, [b"hello"], "holds bytes"),
    (str, "a\x00b", "NUL"),
    (dict[str, int], {"\x00": 1}, "NUL"),
    (str, "\ud800", "surrogate"),
    (float, math.nan, "holds nan"),
    (float | None, math.inf, "holds inf"),
    (dict[str, Any], {"a": [-math.inf]}, "holds -inf"),
    (Any, object(), "object is not supported"),
    (None, NOW, "annotate the parameter"),
    (None, {1: 2}, "annotate the parameter"),
    (str, "x" * 2**20, "over the 1,048,576 allowed.*max_payload_size"),
    (list, nested(101), "100 levels"),
    (list, nested(100_000), "100 levels"),
    (Order, 7, "must be an instance of Order, not int; pass the object itself"),
    (Order, None, "not NoneType"),
    (Order, Order(), "session.add"),
]


def test_bad_value_is_refused_by_name_and_the_transaction_lives(app):
    with app.Session.begin() as session:
        session.add(Order())
        for annotation, value, message in REFUSED:
            task = task_taking(app, annotation)
            with pytest.raises(ArgumentError, match=f"(?s)Argument 'value'.*({message})"):
                session.enqueue(task, value)
            with pytest.raises(ArgumentError, match=f"(?s)Item 0: Argument 'value'.*({message})"):
                session.enqueue_many(task, [{"value": value}])
    assert app.sql("SELECT count(*) FROM orders UNION ALL SELECT count(*) FROM jobs") == [1, 0]


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {}, "'value' .* is missing"),
        ((1, 2), {}, "takes 1 positional"),
        ((1,), {"value": 1}, "given twice"),
        ((1,), {"delay": 5}, r"'delay' .* does not exist.*using\("),
    ],
)
def test_call_that_does_not_fit_the_signature(app, args, kwargs, message):
    with pytest.raises(ArgumentError, match=message):
        app.enqueue(task_taking(app, int), *args, **kwargs)


def test_bad_options_are_refused(app):
    task = task_taking(app, int)
    for options, message in [
        ({"run_at": datetime(2030, 1, 1)}, "run_at must be a datetime with a time zone"),
        ({"run_at": NOW, "delay": 1}, "not both"),
        ({"delay": -1}, "delay must be zero or more"),
        ({"delay": math.nan}, "delay must be"),
        ({"delay": "5m"}, "timedelta or a number of seconds"),
        ({"priority": 2**15}, "priority must be an int from"),
        ({"max_attempts": 0}, "max_attempts must be"),
        ({"queue": "a\x00"}, "queue must be"),
        ({"queue": "mail "}, "space"),
        ({"columns": {"status": "done"}}, r"own columns \(tenant_id\)"),
        ({"prority": 1}, "Unknown job option 'prority'"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            task.using(**options)


def test_bad_task_options_are_refused(app):
    for options, message in [
        ({"backoff": "5m"}, "backoff must be a timedelta"),
        ({"timeout": 0}, "timeout must be more than zero"),
        ({"retries": 3}, "Unknown task option 'retries'"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            app.jobs.task(name="bad", **options)(lambda: None)


def test_using_stacks_and_leaves_the_task_alone(app):
    task = task_taking(app, int)
    special = task.using(queue="mail", run_at=NOW).using(priority=3, delay=timedelta(hours=1))
    first, second = app.get(app.enqueue(special, 1)), app.get(app.enqueue(task, 1))
    assert (first.queue, first.priority) == ("mail", 3)
    assert first.run_at - first.enqueued_at == timedelta(hours=1)
    assert (second.queue, second.priority, second.run_at) == ("default", 0, second.enqueued_at)


def test_payload_limit_is_adjustable(app):
    app.jobs = JobQueue(Job, app.engine, max_payload_size=4 * 2**20)
    seen = []
    app.enqueue(task_taking(app, str, seen), "x" * 3 * 2**20)
    app.work()
    assert list(map(len, seen)) == [3 * 2**20]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(st.characters()), inner),
    max_leaves=8,
)


@settings(
    derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(JSON)
def test_whatever_is_accepted_is_stored_faithfully(app, value):
    task = task_taking(app, Any)
    try:
        job = app.enqueue(task, value)
    except ArgumentError as error:
        assert any(word in str(error) for word in ("NUL", "surrogate", "nan", "inf"))  # noqa: PT017
    else:
        assert as_floats(app.get(job).payload["value"]) == as_floats(value)


def as_floats(value):
    """JSONB writes 1e300 out in digits, which only an annotation makes a float again."""
    if isinstance(value, dict):
        return {key: as_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(as_floats, value))
    return float(value) if type(value) is int else value


def test_handlers_that_cannot_work_are_refused_at_definition(app):
    def variadic(*numbers): ...

    def generator():
        yield

    async def wrong_context(ctx: Context): ...

    def late_context(number: int, ctx: AsyncContext): ...

    def twice(): ...

    app.jobs.task(twice)
    for function, message in [
        (variadic, "by position alone"),
        (generator, "is a generator"),
        (wrong_context, "takes AsyncContext"),
        (late_context, "as the first parameter"),
        (twice, "already has a task named 'twice'"),
        (lambda: None, "pass name="),
        ("name", "Options go by keyword"),
    ]:
        with pytest.raises(DefinitionError, match=message):
            app.jobs.task(function)


def test_annotations_may_be_strings(app):
    @app.jobs.task
    def deferred(ctx: "Context", order: "Order", point: "Point") -> "Missing":  # noqa: F821
        return [ctx.attempt, order.id, point.x]

    @app.jobs.task
    def broken(value: "Missing"): ...  # noqa: F821

    with pytest.raises(DefinitionError, match="'value' with a type that cannot be found"):
        app.enqueue(broken, 1)
    del app.jobs._definition.handlers["broken"]
    with app.Session.begin() as session:
        session.add(order := Order())
        handle = session.enqueue(deferred, order, Point(2, NOW))
    app.work()
    assert app.get(handle).result == [1, 1, 2]


def test_plain_function_cannot_be_enqueued(app):
    with pytest.raises(ArgumentError, match=r"@jobs\.task"):
        app.enqueue(print)
