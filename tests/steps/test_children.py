"""`ctx.run()` and `ctx.map()`, and the removal of steps with their jobs."""

from dataclasses import dataclass
from decimal import Decimal

import pytest

from sqla_queue import Abort, Context, JobFailed, Snooze
from sqla_queue.maintenance import gone_jobs
from tests.support.app import Order
from tests.support.maintaining import count, maintain, queue_keeping
from tests.support.steps import let_pass, retry, send, steps_of, write


@dataclass
class Label:
    price: Decimal


@pytest.fixture
def broken():
    return {2}


@pytest.fixture
def double(app, broken):
    @app.jobs.task
    def double(ctx: Context, number: int) -> int:
        if number in broken:
            raise Abort(f"cannot double {number}")
        return 2 * write(ctx, number)

    return double


def test_children_start_once_and_give_typed_results_in_order(app, work):
    runs = []

    @app.jobs.task
    def label(ctx: Context, number: int) -> Label:
        return Label(Decimal(write(ctx, number)))

    @app.jobs.task
    async def long_text() -> str:
        return "".join(map(str, range(2_000)))

    @app.jobs.task(max_attempts=1)
    def flow(ctx: Context) -> None:
        runs.append(None)
        one = ctx.run("one", label.using(priority=1), 100)
        many = ctx.map("many", label, ({"number": n} for n in range(30, 0, -1)))
        text = ctx.run("text", app.jobs.named("long_text"))
        runs[-1] = (one, many, len(text), ctx.map("none", label, []), ctx.parent_results())

    first = app.enqueue(app.jobs.task(name="first")(lambda: "before"))
    job = app.enqueue(flow.using(after=first))
    work()
    labels = [Label(Decimal(n)) for n in range(30, 0, -1)]
    assert runs == [None] * 3 + [(Label(Decimal(100)), labels, 6890, [], {first: "before"})]
    assert app.effects() == [*range(1, 31), 100]
    assert [len(step.children) for step in app.get(job).steps] == [1, 30, 1, 0]
    assert count(app, "jobs_dependencies") == count(app, "jobs_signals") == 0


def test_a_failed_child_raises_once_all_have_ended_and_on_every_replay(app, work, double, broken):
    @app.jobs.task
    def flow(ctx: Context) -> str:
        try:
            ctx.map("doubles", double, [{"number": n} for n in (1, 2, 3)])
        except JobFailed as error:
            ctx.wait_for("go on")
            return str(error)
        return "fine"

    job = app.enqueue(flow)
    work()
    assert app.effects() == [1, 3]
    child = app.get(job).steps[0].children[1]
    broken.clear()
    retry(app, child)
    work()
    send(app, "go on", to=job)
    work()
    assert app.get(job).result == f"In step 'doubles', job {child} is dead: Abort: cannot double 2"


def test_retrying_the_parent_retries_its_dead_children(app, work, double, broken):
    @app.jobs.task
    def middle(ctx: Context) -> list[int]:
        return ctx.map("doubles", double, [{"number": n} for n in (1, 2, 3)])

    @app.jobs.task
    def flow(ctx: Context) -> list[int]:
        return ctx.run("middle", middle)

    job = app.enqueue(flow.using(serial="key"))
    work()
    assert (app.counts(), app.get(job).attempts) == ({"dead": 3, "done": 2}, 1)
    broken.clear()
    assert retry(app, job) == 1
    work()
    assert (app.get(job).result, app.effects()) == ([2, 4, 6], [1, 2, 3])


def test_retrying_from_the_step_starts_new_children(app, double, broken):
    flow = app.jobs.task(name="flow")(lambda ctx: ctx.run("double", double, 2))
    job = app.enqueue(flow)
    app.work()
    broken.clear()
    retry(app, job, from_step="double")
    app.work()
    assert (app.get(job).result, app.counts()) == (4, {"dead": 1, "done": 2})


def test_cancelling_the_parent_cancels_its_descendants_but_not_a_unique_one(app, work):
    @app.jobs.task
    def leaf() -> None:
        raise Snooze(1000)

    @app.jobs.task
    def middle(ctx: Context, is_unique: bool) -> None:
        ctx.run("leaf", leaf.using(unique=is_unique))

    @app.jobs.task
    def flow(ctx: Context) -> None:
        ctx.map("middles", middle, [{"is_unique": False}, {"is_unique": True}])

    job = app.enqueue(flow)
    work()
    with app.Session.begin() as session:
        assert app.jobs.cancel(session, job) == 1
    assert app.counts() == {"cancelled": 4, "pending": 1}
    assert count(app, "jobs_dependencies") == 0


def test_a_parent_that_is_cancelled_as_it_goes_to_sleep_cancels_its_child(app, double):
    @app.jobs.task
    def flow(ctx: Context) -> None:
        try:
            ctx.run("later", double.using(delay=1000), 1)
        finally:
            with app.Session.begin() as session:
                app.jobs.cancel(session, ctx.job_id)

    app.enqueue(flow)
    app.work()
    assert app.counts() == {"cancelled": 2}


@pytest.mark.parametrize("how", ["cancelled", "gone"])
def test_a_child_that_is_cancelled_or_deleted_fails_the_step(app, double, how):
    flow = app.jobs.task(name="flow")(lambda ctx: ctx.run("later", double.using(delay=1000), 1))
    job = app.enqueue(flow)
    app.work()
    [child] = app.get(job).waits_for.children
    if how == "gone":
        app.sql("DELETE FROM jobs WHERE id = :child", child=child)
        maintain(app.jobs)
    else:
        with app.Session.begin() as session:
            app.jobs.cancel(session, child)
    app.work()
    assert f"JobFailed: In step 'later', job {child} is {how}" in app.get(job).last_error


def test_what_cannot_work_is_refused(app, double):
    unstorable = app.jobs.task(name="unstorable")(lambda: object())

    @app.jobs.task
    def row() -> Order: ...

    misuses = {
        "return its id": lambda ctx: ctx.run("a", row),
        "would wait for ever": lambda ctx: ctx.run("a", double.using(serial="key"), 1),
        "does not fit its annotation": lambda ctx: ctx.map("a", double, [{"number": "one"}]),
        "was not kept": lambda ctx: ctx.run("a", unstorable),
    }
    flow = app.jobs.task(name="flow")(lambda ctx, problem: misuses[problem](ctx))
    ids = app.enqueue_many(flow.using(serial="key"), [{"problem": each} for each in misuses])
    app.work()
    assert app.counts() == {"dead": 4, "done": 1}
    for problem, job in zip(misuses, ids, strict=True):
        assert problem in app.get(job).last_error


@pytest.mark.parametrize("key", ["serial", "unique"])
def test_a_grandchild_that_would_wait_for_its_grandparent_is_refused(app, work, key):
    options = {"unique_until": "finished"} if key == "unique" else {}

    @app.jobs.task(**options)
    def outer(ctx: Context) -> None:
        ctx.run("middle", middle)

    @app.jobs.task
    def middle(ctx: Context) -> None:
        ctx.run("inner", outer.using(**{key: "key"}))

    job = app.enqueue(outer.using(**{key: "key"}))
    work()
    assert app.counts() == {"dead": 2}
    assert "would wait for ever" in app.get(job).last_error


def test_a_renamed_step_takes_over_its_unique_child(app, double):
    names = ["new", "old"]

    @app.jobs.task
    def flow(ctx: Context) -> int:
        return ctx.run(names[-1], double.using(unique="key", delay=3600), 1)

    job = app.enqueue(flow)
    app.work()
    names.pop()
    with app.Session.begin() as session:
        app.jobs.reschedule(session, job, delay=0)
    app.work()
    let_pass(app, 3600)
    app.work()
    assert (app.get(job).result, app.get(job).errors) == (2, [])


def test_children_need_history(app):
    jobs = queue_keeping(app.engine, False, "brief")
    child = jobs.task(name="child")(lambda: None)
    job = app.enqueue(jobs.task(name="flow")(lambda ctx: ctx.run("a", child)))
    jobs.worker(burst=True).run()
    with app.Session() as session:
        assert "need Job.__keep_history__" in jobs.get(session, job).last_error


def test_steps_and_messages_go_with_history_and_with_a_discard(app, monkeypatch):
    monkeypatch.setattr(gone_jobs, "BATCH", 3)
    app.jobs._columns.statements.clear()

    @app.jobs.task
    def flow(ctx: Context, end: str) -> None:
        ctx.step("a", list)
        ctx.step("b", list)
        if end == "dead":
            raise Abort
        ctx.sleep("rest", 10**9 if end == "asleep" else 0)

    ends = ["asleep", "kept", "dead", "expired", "expired", "dead", "expired"]
    ids = app.enqueue_many(flow, [{"end": each} for each in ends])
    send(app, "unread", to=ids)
    app.work()
    let_pass(app, 30 * 86_400)
    long_ago = "now() - interval '30 days'"
    app.sql(f"UPDATE jobs SET enqueued_at = {long_ago}")
    app.sql(f"UPDATE jobs_history SET enqueued_at = {long_ago}")
    app.sql(f"UPDATE jobs_history SET finished_at = {long_ago} WHERE payload->>'end' = 'expired'")
    with app.Session.begin() as session:
        app.jobs.discard(session, ids[5])
    assert ids[5] not in app.sql(
        "SELECT job_id FROM jobs_steps UNION SELECT job_id FROM jobs_messages"
    )
    maintain(app.jobs)
    app.jobs._columns.statements.clear()
    for table in ("jobs_steps", "jobs_messages"):
        assert app.sql(f"SELECT DISTINCT job_id FROM {table} ORDER BY 1") == ids[:3]
    assert steps_of(app, ids[1]) == [("a", "done"), ("b", "done"), ("rest", "done")]
