"""Searching by argument, the order of listings, flows, and each task's activity."""

from datetime import UTC, datetime, timedelta
from uuid import UUID, uuid4

import pytest
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from sqla_queue import Abort, ArgumentError, QueueMixin, RowQueue
from sqla_queue.queries import listing, ordering, sampling
from tests.monitoring.test_reading import add, add_done, every_page, ids
from tests.support.app import Email
from tests.support.flows import fan_in


@pytest.fixture
def session(app):
    with app.Session() as session:
        yield session


CUSTOMERS = [
    {"customer": "cus_1199", "to": ["Ann.Lee+a@Example.com"]},
    {"customer": 1199, "to": "joann.lee+a@example.com"},
    {"customer": 11990, "note": 'Dear\nÉmile "E" Müller, 100%'},
    {"api_key": "hunter2", "deep": [{"credentials": {"user": "root", "mail": "bo@example.org"}}]},
    {"credentials": {"mail": "bo@example.org"}, "to": "bo@example.org"},
]


def test_a_word_finds_its_jobs_live_or_finished(app, session):
    @app.jobs.task
    def send(values: dict): ...

    for number, values in enumerate(CUSTOMERS):
        app.enqueue(send.using(delay=number % 2 * 60, columns={"tenant_id": 70 + number}), values)
    app.work()
    expected = {
        " ann.lee+A@EXAMPLE.COM ": [1],
        "CUS_1199": [1],
        1199: [2, 1],
        "@example.com": [2, 1],
        "éMILE": [3],
        'e" MU\N{COMBINING DIAERESIS}LLER': [3],
        "100%": [3],
        "73": [4],
        "bo@example.org": [5],
        **{text: [] for text in ("hunter2", "root", "119", ".*", "%_", "\\q", "(", "'; --")},
    }
    assert {text: ids(app.jobs.find(session, argument=text)) for text in expected} == expected
    assert app.jobs.cancel(session, where=app.jobs.matching(argument=1199)) == 1


@pytest.mark.parametrize("text", ["", " ", "a\0", "a" * 501])
def test_a_search_for_nothing_or_too_much_is_refused(app, session, text):
    with pytest.raises(ArgumentError, match="argument"):
        app.jobs.find(session, argument=text)


def test_a_search_says_how_far_it_looked_and_large_arguments_shorten_it(app, session, monkeypatch):
    monkeypatch.setattr(listing, "SEARCHED", 100)
    padding = "CASE WHEN n > 100 THEN repeat('x', 900) END"
    times = "timestamptz '2020-01-01Z' + n * interval '1 day'"
    payload = f"jsonb_build_object('to', 'c' || n % 100, 'text', {padding})"
    add(app, 200, payload=payload, enqueued_at=times)
    pages = every_page(app.jobs, session, argument="C7")
    assert [job for page in pages for job in ids(page)] == [107, 7]
    first = pages[0]
    assert first.is_cut_short
    assert 185 < int(first.next_cursor) < 195
    assert first.searched_back_to == datetime(2020, 1, 1, tzinfo=UTC) + timedelta(
        int(first.next_cursor)
    )
    assert (pages[-1].is_cut_short, pages[-1].searched_back_to) == (False, None)


def test_rows_are_searched_by_their_own_columns(app, session):
    session.enqueue(Email(id=1, region="US-east"))
    session.enqueue(Email(id=2))
    assert ids(app.emails.find(session, argument="us")) == [1]
    with pytest.raises(ArgumentError, match="Only a JobQueue has flows"):
        app.emails.retry_flow(session, 1)


class Base(DeclarativeBase):
    pass


class Upload(QueueMixin, Base):
    __tablename__ = "uploads"
    id: Mapped[UUID] = mapped_column(primary_key=True, default=uuid4)
    number: Mapped[int]


@pytest.fixture
def uploads(app):
    """300 rows with random keys, enqueued three at a time. The first three have no time."""
    Base.metadata.create_all(app.engine)
    times = "now() - interval '1 day' + nullif((n - 1) / 3, 0) * interval '1 second'"
    status = "CASE WHEN n % 50 = 0 THEN 'dead' ELSE 'done' END"
    columns = {"queue_enqueued_at": times, "queue_status": status}
    add(app, 300, "uploads", id="gen_random_uuid()", number="(n - 1) / 3", **columns)
    return RowQueue(Upload, app.engine)


def numbers(pages):
    return [row.number for page in pages for row in page]


def test_rows_with_random_keys_are_newest_first(uploads, session, monkeypatch):
    monkeypatch.setattr(listing, "SEARCHED", 40)
    assert numbers(every_page(uploads, session, limit=23)) == [n // 3 for n in range(299, -1, -1)]
    assert numbers(every_page(uploads, session, argument="17")) == [17] * 3


def test_too_many_to_sort_are_listed_by_key_and_say_so(uploads, session, monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLED_BLOCKS", 2)
    monkeypatch.setattr(ordering, "SORTED_UP_TO", 100)
    pages = every_page(uploads, session, limit=200)
    assert [(len(page.jobs), page.is_newest_first) for page in pages] == [
        (200, False),
        (100, False),
    ]
    assert numbers([uploads.find(session, status="dead")]) == [99, 83, 66, 49, 33, 16]


def test_an_index_keeps_any_number_of_rows_newest_first(app, uploads, session, monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLED_BLOCKS", 2)
    monkeypatch.setattr(ordering, "SORTED_UP_TO", 100)
    monkeypatch.setattr(listing, "SEARCHED", 40)
    app.sql("CREATE INDEX ON uploads (coalesce(queue_enqueued_at, 'epoch'), id)")
    assert numbers(every_page(uploads, session, limit=23)) == [n // 3 for n in range(299, -1, -1)]
    pages = every_page(uploads, session, columns={"number": 17})
    assert (numbers(pages), len(pages)) == ([17] * 3, 8)  # and a search goes a stretch at a time


def test_a_flow_has_its_dead_parts_first_and_is_retried_as_one(app, session):
    flow, other = fan_in(app, 30, dead={20, 25}), fan_in(app, 2, dead={0})
    dead = [flow.parents[20], flow.parents[25]]
    assert [job.id for job in app.jobs.dependencies(session, flow.child, limit=2).parents] == dead
    found = app.jobs.flow(session, flow.parents[0])
    assert [len(stage) for stage in found.stages] == [30, 1, 1]
    assert [(job.id, job.last_error) for job in found.stages[0][:2]] == [
        (each, "Abort: The scanner is offline") for each in dead
    ]
    assert (found.parents[flow.last], found.has_more) == ([flow.child], False)
    nearest = app.jobs.flow(session, flow.child, limit=3)
    assert ([job.id for job in nearest.stages[0]], nearest.has_more) == (dead, True)

    flow.mend()
    assert app.jobs.retry_flow(session, flow.last) == 4
    session.commit()
    app.work()
    assert app.get(flow.last).status == "done"
    assert app.get(other.parents[0]).status == "dead"


def test_a_job_without_dependencies_is_a_flow_of_one(app, session):
    add(app, 2, status="'dead'")
    assert [[job.id for job in stage] for stage in app.jobs.flow(session, 1).stages] == [[1]]
    assert app.jobs.retry_flow(session, 1) == 1
    assert app.jobs.retry_flow(session, 99) == 0


def test_each_task_has_its_own_activity(app, session):
    @app.jobs.task
    def charge():
        raise Abort("Declined")

    app.enqueue(charge)
    app.work()
    add_done(app, 4, seconds_ago="n * 1000")
    found = app.jobs.task_activity(session, buckets=3)
    totals = {task: [*map(each.total, ("done", "failed", "dead"))] for task, each in found.items()}
    assert totals == {"charge": [0, 1, 1], "work": [3, 0, 0]}
    assert [each.mean("mean_duration") for each in found.values()] == [None, 2]
    assert found["work"].buckets[0].longest_duration == 2
