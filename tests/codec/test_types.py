"""Types that msgspec cannot rebuild alone, and what a value holds beside its fields."""

import os
import threading
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Sequence
from dataclasses import InitVar, dataclass
from datetime import UTC, date, datetime, timedelta
from functools import cached_property, singledispatch
from hashlib import sha256
from ipaddress import IPv4Address
from pathlib import Path
from typing import AnyStr, LiteralString, TypeVar, Union
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pytest
from pydantic import AwareDatetime, BaseModel, Field, FutureDate, HttpUrl, JsonValue, SecretStr
from pydantic_core import core_schema
from typing_extensions import TypeAliasType

from sqla_queue import ArgumentError
from tests.support.tasks import sent_both_ways, task_taking

NINE = datetime(2027, 3, 27, 9, tzinfo=ZoneInfo("Europe/Berlin"))
URL = HttpUrl("https://example.com/a")
DOCUMENT = {"a": [1, 2.0, None, True, {"b": "c"}]}

T = TypeVar("T")
Json = Union[dict[str, "Json"], list["Json"], str, int, float, bool, None]  # noqa: UP007
Times = list["Times"] | datetime
Tree = TypeAliasType("Tree", "list[Tree] | datetime | UUID")
Some = TypeAliasType("Some", list[T] | None, type_params=(T,))


class Email:
    """Like `EmailStr`, whose values are plain text, and which needs another package."""

    @classmethod
    def __get_pydantic_core_schema__(cls, *_):
        return core_schema.str_schema(pattern="@", to_lower=True)


@dataclass
class Link:
    url: HttpUrl
    seen: AwareDatetime | None
    times: Times


@dataclass
class Page:
    content: Json


@dataclass
class Report:
    size: int
    scale: InitVar[int] = 1

    def __post_init__(self, scale):
        self.scaled = self.size * scale


@dataclass
class Order:
    size: int

    def __post_init__(self):
        self.id, self.lock, self.remarks = uuid4().hex, threading.Lock(), []

    @cached_property
    def price(self):
        return self.size * 2


class Patch(BaseModel):
    name: str | None = None
    tags: list[str] = Field(default_factory=list)


class Patches(BaseModel):
    patches: list[Patch]


def having(value, **attributes):
    vars(value).update(attributes)
    return value


INTACT = {
    "pydantic": [
        (HttpUrl, URL),
        (list[HttpUrl | str], [URL, str(URL)]),
        (AwareDatetime, NINE),
        (Email, "Ann@Example.com"),
        (Link, Link(URL, NINE, [[NINE]])),
    ],
    "collections": [
        (deque, deque([1])),
        (deque[datetime], deque([NINE], maxlen=3)),
        (Sequence[int], deque([1])),
        (OrderedDict[str, int], OrderedDict(total=1, id=2)),
        (Counter[str], Counter("aab")),
        (Iterable[date], [NINE.date()]),
    ],
    "aliases": [
        (Page, Page(DOCUMENT)),
        (dict[str, JsonValue], DOCUMENT),
        (Tree, [NINE, [UUID(int=1)]]),
        (Some[datetime], [NINE]),
    ],
    "standard library": [
        (IPv4Address, IPv4Address("192.0.2.1")),
        (ZoneInfo, NINE.tzinfo),
        (str | os.PathLike[str], Path("a")),
        (LiteralString, "a"),
        (AnyStr, b"a"),
    ],
}


@pytest.mark.parametrize("kind", INTACT)
def test_value_arrives_intact(app, kind):
    seen = sent_both_ways(app, INTACT[kind])
    assert repr(seen[::2]) == repr(seen[1::2]) == repr([value for _, value in INTACT[kind]])


REFUSED = {
    "attribute": (Order, having(Order(1), rush=True), "would lose its attribute rush"),
    "nested": (list[Order], [Order(1), having(Order(1), rush=True)], "at '1'.*attribute rush"),
    "filled in later": (Order, having(Order(1), remarks=["fragile"]), "attribute remarks"),
    "InitVar": (Report, Report(1, 5), "attribute scaled"),
    "naive": (AwareDatetime, datetime(2027, 1, 1), "timezone"),
    "no address": (Email, "ann", "should match pattern"),
    "secret": (SecretStr, SecretStr("a"), "changes on its way"),
    "not JSON": (JsonValue, {"at": NINE}, "holds datetime at 'at'"),
    "any model": (BaseModel, Patch(), "name the model's own class"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_value_that_would_change_is_refused(app, kind):
    annotation, value, message = REFUSED[kind]
    task = task_taking(app, annotation)
    with pytest.raises(ArgumentError, match=message):
        app.enqueue(task, value)
    with pytest.raises(ArgumentError, match=message):
        app.enqueue_many(task, [{"value": value}])


def test_what_a_record_computes_is_computed_again(app):
    order = Order(2)
    assert order.price == 4
    seen = sent_both_ways(app, [(Order, order), (Report, Report(3))])
    assert (seen[0].price, seen[1].price, seen[2].scaled, seen[3].scaled) == (4, 4, 3, 3)


def test_a_future_date_may_have_passed_when_the_job_runs(app):
    seen, past = [], datetime.now(UTC).date() - timedelta(days=2)
    task = task_taking(app, FutureDate, seen)
    app.sql(
        "INSERT INTO jobs (task, payload) VALUES (:t, :p)", t=task.name, p=f'{{"value": "{past}"}}'
    )
    app.work()
    assert seen == [past]


def test_models_that_differ_in_what_is_set_are_not_duplicates(app):
    appended = Patch()
    appended.tags.append("a")
    patches = [Patch(), Patch(name=None), Patch(tags=[]), Patch(tags=["a"]), appended]
    for annotation, values in [
        (Patch, patches),
        (Patches, [Patches(patches=[each, each]) for each in patches]),
    ]:
        task = task_taking(app, annotation, unique=True)
        first, again = ([app.enqueue(task, each) for each in values] for _ in range(2))
        assert first == again
        assert len(set(first)) == len(values)


def test_a_model_that_leaves_defaults_unset_keeps_the_key_of_waiting_jobs(app):
    app.enqueue(task_taking(app, Patch, unique=True), Patch(name="a"))
    key = sha256(b'{"value":{"name":"a","tags":[]}}').hexdigest()
    assert app.sql("SELECT unique_key FROM jobs") == [key]


def test_singledispatch_goes_by_the_class_that_was_passed(app):
    @singledispatch
    def describe(value, prefix: str = ""):
        return "other"

    @singledispatch
    async def later(value: object):
        return "other"

    task, async_task = app.jobs.task(describe), app.jobs.task(later)

    @describe.register
    def _(value: date, prefix=""):
        return f"{prefix}{value.year}"

    @later.register
    async def _(value: Order):
        return value.price

    ids = [app.enqueue(task, each, "in ") for each in (NINE.date(), "2027-03-27")]
    ids += [app.enqueue(async_task, each) for each in (Order(2), {"size": 2})]
    app.work()
    assert [app.get(each).result for each in ids] == ["in 2027", "other", 4, "other"]
