"""An argument arrives equal, of the same type and time zone, or is refused at the call."""

import enum
import json
import typing
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, is_dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from hashlib import sha256
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, TypedDict, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from sqla_queue import ArgumentError, JobQueue
from sqla_queue.codec.reader import without_notes
from tests.support.app import Job
from tests.support.tasks import sent_both_ways, task_taking

BERLIN = ZoneInfo("Europe/Berlin")
EVE_OF_SUMMER = datetime(2027, 3, 27, 9, tzinfo=BERLIN)
REPEATED = datetime(2027, 10, 31, 2, 30, tzinfo=BERLIN, fold=1)


class Colour(enum.Enum):
    RED = "red"


@dataclass(frozen=True)
class Options:
    size: int


@dataclass(frozen=True)
class RemoteOptions(Options):
    region: str


class Mail(pydantic.BaseModel):
    to: str


class Sms(pydantic.BaseModel):
    to: str


class Meeting(pydantic.BaseModel, frozen=True):
    at: datetime = pydantic.Field(validation_alias="startsAt")
    room: int = pydantic.Field(0, serialization_alias="roomNumber")


@dataclass
class Notice:
    by: Mail | Sms
    then: "Notice | None" = None


class Slot(NamedTuple):
    at: datetime
    by: Mail | Sms


class Form(TypedDict):
    by: Mail | Sms


class Alarm(msgspec.Struct, frozen=True, rename="camel"):
    rings_at: datetime


class Message(msgspec.Struct, tag=True, rename="camel", kw_only=True):
    sent_by: Mail | Sms
    then: "Message | None" = None


class Pair(msgspec.Struct, array_like=True):
    key: str | UUID
    count: int = 1


T = TypeVar("T")


@dataclass
class Box(Generic[T]):
    content: T
    by: Options | RemoteOptions | None = None


class Envelope(pydantic.BaseModel):
    by: Mail | Sms | None = None
    at: datetime | None = None
    data: dict[str, Any] = {}
    links: Sequence[pydantic.HttpUrl] | None = None


class Rate(enum.Enum):
    HALF = 0.5


class Frozen(datetime):
    """As freezegun, pendulum and pandas make them."""


class Int64:
    """Like numpy's integers, this is no subclass of int."""

    shape = ()

    def item(self):
        return 3

    def __eq__(self, other):
        return other == 3


class Nameless(tzinfo):
    def utcoffset(self, moment):
        return moment and timedelta(hours=1)


def exactly(value):
    """A form in which types and zones count."""
    if isinstance(value, datetime | time):
        return value.isoformat(), value.fold, getattr(value.tzinfo, "key", None)
    if isinstance(value, dict):
        return dict, frozenset(map(exactly, value.items()))
    if isinstance(value, set | frozenset):
        return type(value), frozenset(map(exactly, value))
    if isinstance(value, list | tuple):
        return type(value), tuple(map(exactly, value))
    if isinstance(value, msgspec.Struct):
        return type(value), exactly(msgspec.structs.asdict(value))
    if is_dataclass(value) or isinstance(value, pydantic.BaseModel):
        return type(value), exactly([vars(value), getattr(value, "model_fields_set", None)])
    return type(value), value


def arrivals(app, cases):
    """What a handler gets for each value, which must not depend on how it was enqueued."""
    seen = sent_both_ways(app, cases)
    assert exactly(seen[::2]) == exactly(seen[1::2])
    return seen[::2]


INTACT = {
    "large floats": [(None, 6.022e23), (dict, {"1e30]": [-1e16, 10**30]}), (int | float, 1e300)],
    "zones": [
        (datetime, EVE_OF_SUMMER),
        (time, time(9, tzinfo=BERLIN)),
        (dict[datetime, set[datetime]], {REPEATED: {REPEATED, EVE_OF_SUMMER}}),
        (Alarm, Alarm(REPEATED)),
    ],
    "unions": [
        (Mail | Sms, Sms(to="a")),
        (Options | RemoteOptions, RemoteOptions(1, "eu")),
        (list[str | UUID], [UUID(int=1), str(UUID(int=1))]),
        (Notice, Notice(Mail(to="a"), Notice(Sms(to="b")))),
        (Slot, Slot(REPEATED, Sms(to="a"))),
        (Form, {"by": Sms(to="a")}),
    ],
    "unions inside records": [
        (Message, Message(sent_by=Sms(to="a"), then=Message(sent_by=Mail(to="b")))),
        (Pair, Pair(UUID(int=1))),
        (Box[Mail | Sms], Box(Sms(to="a"), RemoteOptions(1, "eu"))),
        (Envelope, Envelope(by=Sms(to="a"), links=("https://example.com",))),
    ],
    "choices": [(Rate, Rate.HALF), (Literal[Colour.RED], Colour.RED)],
    "aliases": [(Meeting, Meeting(startsAt=REPEATED, room=2)), (Meeting, Meeting(startsAt=0))],
    "collections": [(None, {"a": (1, [2])}), (Sequence[int], (1, 2)), (Any, {(1, 2)})],
    "iterables": [(typing.Iterable[int], [1, 2])],
}


@pytest.mark.parametrize("kind", INTACT)
def test_value_arrives_intact(app, kind):
    assert exactly(arrivals(app, INTACT[kind])) == exactly([value for _, value in INTACT[kind]])


def test_lossless_conversions(app):
    cases = [(int, Int64()), (float, 5), (set[float], {1}), (list[int], (1,)), (Any, UUID(int=0))]
    assert exactly(arrivals(app, cases)) == exactly([3, 5.0, {1.0}, [1], str(UUID(int=0))])


def test_a_subclass_of_datetime_arrives_as_a_datetime(app):
    cases = [(datetime, Frozen(2027, 3, 27, 9, tzinfo=BERLIN))]
    assert exactly(arrivals(app, cases)) == exactly([EVE_OF_SUMMER])


def test_an_ordered_dict_keeps_its_order(app):
    columns = OrderedDict(total=OrderedDict({"net": 1, "a": 2}), id=3)
    for seen in sent_both_ways(app, [(dict, columns)]):
        assert (list(seen), list(seen["total"])) == (["total", "id"], ["net", "a"])


def test_each_of_many_values_keeps_what_sets_it_apart(app):
    """Long lists and many calls are compared column by column, and may share one note."""
    fixed = datetime(2027, 1, 1, tzinfo=ZoneInfo("Etc/GMT+1"))
    odd_times = [EVE_OF_SUMMER, None, REPEATED, REPEATED.replace(fold=0), fixed]
    odd_times += [EVE_OF_SUMMER.astimezone(UTC), EVE_OF_SUMMER.astimezone(ZoneInfo("Europe/Rome"))]
    odd_models = [Envelope(), Envelope(by=None, at=EVE_OF_SUMMER), Envelope(at=fixed)]
    seen, sent = [], []
    for annotation, usual, odd_ones in [
        (datetime | None, EVE_OF_SUMMER, odd_times),
        (Envelope, Envelope(at=EVE_OF_SUMMER), [Envelope(at=EVE_OF_SUMMER), *odd_models]),
        (Any, {"a": [1]}, [{"a": (1,)}, {"a": [1.0]}, {"a": [True]}]),
    ]:
        one, many = task_taking(app, annotation, seen), task_taking(app, list[annotation], seen)
        for values in ([usual, odd, usual] for odd in odd_ones):
            app.enqueue_many(one, [{"value": each} for each in values])
            app.enqueue(many, values)
            sent += [*values, values]
    app.work(concurrency=1)
    assert exactly(seen) == exactly(sent)


def test_a_shared_note_leaves_a_default_alone_and_counts_towards_the_size(app):
    seen, noon = [], datetime(2027, 1, 1, 12, tzinfo=UTC)

    def remind(at: datetime = noon, n: int = 0):
        seen.append(at)

    app.enqueue_many(app.jobs.task(remind), [{"at": EVE_OF_SUMMER}, {"n": 1}])
    app.work(concurrency=1)
    assert exactly(seen) == exactly([EVE_OF_SUMMER, noon])
    small = JobQueue(Job, app.engine, max_payload_size=40).task(remind)
    with pytest.raises(ArgumentError, match="with its notes"):
        app.enqueue_many(small, [{"at": EVE_OF_SUMMER}])


def test_a_keyword_may_have_the_name_of_the_notes(app):
    seen = []
    task = app.jobs.task(name="any", unique=True)(lambda **keywords: seen.append(keywords))
    calls = [{"$exact": (1,), "a": (2,)}, {"$exact": {"a": {"collection": "set"}}, "a": [2]}]
    app.enqueue_many(task, calls)
    older = [{"$exact": True}, {"$exact": {}}, {"$exact": {"a": {"equals": 1}}, "a": 1}]
    for payload in map(json.dumps, older):
        app.sql("INSERT INTO jobs (task, payload) VALUES ('any', :p)", p=payload)
    stored = app.sql("SELECT payload::text FROM jobs ORDER BY id")
    app.work(concurrency=1)
    assert len(seen) == 5
    assert all(each in seen for each in calls + older)
    relayed = [json.loads(without_notes(each.encode())) for each in stored]
    assert all(each in relayed for each in json.loads(json.dumps(calls + older)))


def test_a_large_float_is_still_one_as_a_result(app):
    task = app.jobs.task(name="echo")(lambda value: value)
    ids = [app.enqueue(task, each) for each in (6.022e23, [1e16])]
    app.work()
    assert exactly([app.get(each).result for each in ids]) == exactly([6.022e23, [1e16]])


REFUSED = {
    "time in a model's Any": (Envelope, Envelope(data={"at": REPEATED}), "would arrive as str"),
    "subclass": (Options, RemoteOptions(1, "eu"), "as Options.*name RemoteOptions in the annot"),
    "nested subclass": (list[Options], [RemoteOptions(1, "eu")], "holds RemoteOptions at '0'"),
    "unknown field": (Options, {"size": 1, "region": "eu"}, "'region', which would be lost"),
    "dataclass under Any": (Any, Options(1), "would arrive as dict"),
    "keys": (dict, {1: 2}, r"holds int as a key.*dict\[int, ...\]"),
    "text for a date": (date, "2027-01-01", "would arrive as date"),
    "rounding": (float, 2**53 + 1, "would arrive as float"),
    "zone": (datetime, datetime(2027, 1, 1, tzinfo=Nameless()), "use a ZoneInfo"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_value_that_would_change_is_refused(app, kind):
    annotation, value, message = REFUSED[kind]
    task, topic = task_taking(app, annotation), app.jobs.topic("news", annotation)
    with app.Session() as session:
        with pytest.raises(ArgumentError, match=message):
            session.enqueue(task, value)
        with pytest.raises(ArgumentError, match=message):
            session.enqueue_many(task, [{"value": value}])
        with pytest.raises(ArgumentError, match=message):
            session.publish(topic, value)


def test_items_and_events_keep_their_zone_and_suit_their_subscriber(app):
    seen, topic = {}, app.jobs.topic("times", Sequence[datetime])

    @app.jobs.batch_task
    def batch(items: list[datetime]):
        seen["batch"] = items

    @topic.subscriber(group="same")
    def same(event):
        seen["same"] = event

    @topic.subscriber(group="text")
    def text(event: list[str]):
        seen["text"] = event

    with app.Session.begin() as session:
        session.enqueue(batch, REPEATED)
        session.publish(topic, (REPEATED,))
    app.work()
    expected = {"batch": [REPEATED], "same": (REPEATED,), "text": [REPEATED.isoformat()]}
    assert exactly(seen) == exactly(expected)


def test_payloads_written_by_hand(app):
    seen = []
    task = task_taking(app, Options | RemoteOptions | datetime, seen)
    for payload in (
        '{"value": {"size": 1, "region": "eu"}}',
        '{"value": "2027-01-01T00:00:00Z", "$exact": {"value": {"zone": "Nowhere"}}}',
    ):
        app.sql("INSERT INTO jobs (task, payload) VALUES (:t, :p)", t=task.name, p=payload)
    app.work()
    assert (seen, app.counts()) == ([RemoteOptions(1, "eu")], {"done": 1, "dead": 1})
    assert without_notes(payload.encode()) == b'{"value":"2027-01-01T00:00:00Z"}'


def test_unique_keys_of_unsortable_and_look_alike_values(app):
    numbers, message = (
        task_taking(app, dict[int, str], unique=True),
        task_taking(app, Mail | Sms, unique=True),
    )
    ids = [app.enqueue(numbers, each) for each in ({1: "a", 2: "b"}, {2: "b", 1: "a"}, {1: "b"})]
    assert ids[0] == ids[1] != ids[2]
    ids = [app.enqueue(message, each) for each in (Sms(to="a"), Sms(to="a"), Mail(to="a"))]
    assert ids[0] == ids[1] != ids[2]


def test_unique_keys_stay_as_waiting_jobs_hold_them(app):
    cases = [(None, [6e23, (1,)]), (datetime, REPEATED), (Mail, Mail(to="a")), (set[int], {2, 1})]
    canonical = ["[6e23,[1]]", '"2027-10-31T02:30:00+01:00"', '{"to":"a"}', "[1,2]"]
    for annotation, value in cases:
        app.enqueue(task_taking(app, annotation, unique=True), value)
    keys = [sha256(f'{{"value":{each}}}'.encode()).hexdigest() for each in canonical]
    assert app.sql("SELECT unique_key FROM jobs ORDER BY id") == keys


def test_notes_leave_the_unique_key_alone(app):
    task = task_taking(app, datetime, unique=True)
    as_offset = EVE_OF_SUMMER.astimezone(timezone(timedelta(hours=1)))
    assert app.enqueue(task, as_offset) == app.enqueue(task, EVE_OF_SUMMER)


TEXT = st.text(st.characters(min_codepoint=1, exclude_categories=["Cs"]), max_size=4)
ZONES = st.sampled_from([None, UTC, BERLIN, ZoneInfo("Australia/Lord_Howe")])
MOMENTS = st.just(REPEATED) | st.datetimes(datetime(1990, 1, 1), timezones=ZONES)
FLOATS = st.floats(allow_nan=False, allow_infinity=False)
PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | FLOATS | TEXT,
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(TEXT, inner),
    max_leaves=4,
)
KEYS = [(str, TEXT), (int, st.integers()), (UUID, st.uuids()), (datetime, MOMENTS)]
MESSAGES = st.builds(Mail, to=TEXT) | st.builds(Sms, to=TEXT)
LEAVES = [
    *KEYS,
    (float, FLOATS),
    (bytes, st.binary(max_size=4)),
    (Decimal, st.decimals(allow_nan=False)),
    (timedelta, st.timedeltas()),
    (Colour, st.just(Colour.RED)),
    (Any, PLAIN),
    (int | float, st.integers() | FLOATS),
    (date | datetime, st.dates() | MOMENTS),
    (Path | str, st.just(Path("a")) | TEXT),
    (Mail | Sms, MESSAGES),
    (Meeting, st.builds(lambda at: Meeting(startsAt=at), MOMENTS)),
    (Alarm, st.builds(Alarm, MOMENTS)),
    (Notice, st.builds(Notice, MESSAGES)),
    (Message, st.builds(Message, sent_by=MESSAGES)),
    (Envelope, st.builds(Envelope, by=MESSAGES) | st.builds(Envelope, at=MOMENTS)),
    (frozenset[datetime], st.frozensets(MOMENTS, max_size=2)),
]


def containers(key, inner):
    (key_type, keys), (item, items) = key, inner
    return st.sampled_from(
        [
            (list[item], st.lists(items, max_size=2)),
            (Sequence[item], st.tuples(items)),
            (tuple[key_type, item], st.tuples(keys, items)),
            (dict[key_type, item], st.dictionaries(keys, items, max_size=2)),
            (item | None, items | st.none()),
        ]
    )


KINDS = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.tuples(st.sampled_from(KEYS), inner).flatmap(lambda two: containers(*two)),
    max_leaves=3,
)
STRANGERS = st.sampled_from(
    [RemoteOptions(1, "eu"), {1: 2}, REPEATED, UUID(int=1), b"text", "text", 6e23, Colour.RED]
)
FITTING = KINDS.flatmap(lambda kind: st.tuples(st.just(kind[0]), kind[1], st.just(True)))
STRICT = st.sampled_from([None, str, bytes, UUID, Options, dict[str, int], date | str, Mail | Sms])


@settings(
    derandomize=True,
    deadline=None,
    max_examples=200,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(FITTING | st.tuples(STRICT, STRANGERS, st.just(False)))
def test_any_value_arrives_intact_or_is_refused(app, case):
    annotation, value, must_arrive = case
    task = task_taking(app, annotation)
    for send in (
        lambda session: session.enqueue(task, value),
        lambda session: session.enqueue_many(task, [{"value": value}]),
    ):
        try:
            with app.Session.begin() as session:
                send(session)
        except ArgumentError:
            assert not must_arrive
        else:
            (stored,) = app.sql("DELETE FROM jobs RETURNING payload::text")
            assert exactly(task._handler.codec.decode(stored)["value"]) == exactly(value)
