"""`ctx.step()` and `ctx.checkpoint()`: what commits when, and what a later run skips."""

from decimal import Decimal

import pytest

from sqla_queue import Context
from sqla_queue.jobs import steps as stored_steps
from tests.support.app import Order
from tests.support.steps import fail_once, new_order, retry, write
from tests.support.waiting import wait_until


@pytest.mark.parametrize("runs_sql", [False, True])
def test_a_finished_step_commits_at_once_and_is_not_called_again(app, work, runs_sql):
    calls = []

    @app.jobs.task(backoff=0)
    def flow(ctx: Context) -> list[int]:
        def step(number: int) -> int:
            calls.append(number)
            write(ctx, number)
            if runs_sql:
                ctx.session.flush()
            if number == 3:
                fail_once(ctx)
            return number * 10

        results = [ctx.step("write", step, number) for number in (1, 2, 3)]
        write(ctx, 4)
        return results

    job = app.enqueue(flow)
    work()
    assert calls == [1, 2, 3, 3]
    assert app.effects() == [1, 2, 3, 4]
    record = app.get(job)
    assert record.result == [10, 20, 30]
    assert [(s.name, s.occurrence, s.kind, s.status, s.result) for s in record.steps] == [
        ("write", n, "step", "done", n * 10) for n in (1, 2, 3)
    ]
    assert all(record.enqueued_at < s.started_at < s.finished_at for s in record.steps)
    with app.Session() as session:
        assert app.jobs.find(session).jobs[0].steps == record.steps


def test_a_step_is_durable_before_the_next_begins_and_holds_no_connection(app):
    seen = []

    @app.jobs.task
    def flow(ctx: Context, order: Order) -> None:
        def look() -> None:
            seen.append((order.receipts, app.effects(), len(ctx._transaction.guards)))

        ctx.step("write", write, ctx, 1)
        ctx.step("look", look)

    app.enqueue(flow, new_order(app))
    app.work()
    assert seen == [(0, [1], 0)]


def test_a_first_run_reads_no_steps_and_jobs_share_their_commits(app, monkeypatch):
    monkeypatch.delattr(stored_steps, "read")

    @app.jobs.task
    async def flow(ctx, number: int) -> None:
        await ctx.step("nothing", lambda: None)
        await ctx.step("write", write, ctx, number)

    app.enqueue_many(flow, [{"number": n} for n in range(100)])
    app.work(concurrency=100)
    assert app.effects() == list(range(100))
    assert app.sql("SELECT count(DISTINCT xmin::text) FROM jobs_steps")[0] < 100
    same = "SELECT count(*) FROM effects WHERE xmin::text IN (SELECT xmin::text FROM jobs_steps)"
    assert app.sql(same) == [100]


@pytest.mark.parametrize("writes", [False, True])
def test_a_step_whose_commit_got_no_answer_is_looked_up_and_not_repeated(app, monkeypatch, writes):
    calls, really_write = [], stored_steps.write

    def cut_off(connection, *arguments):
        monkeypatch.undo()
        written = really_write(connection, *arguments)
        connection.exec_driver_sql("COMMIT")
        connection.connection.driver_connection.close()
        return written if writes else connection.exec_driver_sql("SELECT 1")

    @app.jobs.task(max_attempts=1)
    def flow(ctx: Context) -> None:
        try:
            ctx.step("once", lambda: calls.append(write(ctx, 1) if writes else 1))
        except Exception:
            ctx.step("compensate", calls.append, 2)

    monkeypatch.setattr(stored_steps, "write", cut_off)
    job = app.enqueue(flow)
    with app.jobs.worker():
        wait_until(lambda: app.get(job).status.is_final)
    assert (app.get(job).status, calls, app.effects()) == ("done", [1], [1] * writes)
    assert "No answer came" in app.get(job).last_error


def test_a_deploy_may_add_remove_and_reorder_steps(app, work):
    names, calls = ["a", "b", "c"], []

    def step(name: str) -> str:
        calls.append(name)
        return name

    @app.jobs.task(max_attempts=1)
    def flow(ctx: Context) -> list[str]:
        results = [ctx.step(name, step, name) for name in names]
        assert "new" in names
        return results

    job = app.enqueue(flow)
    work()
    names[:] = ["new", "c", "a"]
    retry(app, job)
    work()
    assert calls == ["a", "b", "c", "new"]
    assert app.get(job).result == names


def test_a_loop_goes_on_from_its_checkpoint(app, work):
    starts = []

    @app.jobs.task(backoff=0)
    def flow(ctx: Context) -> None:
        ctx.step("prepare", write, ctx, 100)
        starts.append(ctx.last_checkpoint)
        for position in range((ctx.last_checkpoint or (0,))[0], 4):
            write(ctx, position)
            if position == 2:
                fail_once(ctx)
            ctx.checkpoint((position + 1, Decimal(1)))
            assert ctx.last_checkpoint == (position + 1, Decimal(1))

    job = app.enqueue(flow)
    work()
    assert starts == [None, (2, Decimal(1))]
    assert app.effects() == [0, 1, 2, 3, 100]
    assert [(s.kind, s.result) for s in app.get(job).steps] == [
        ("step", 100),
        ("checkpoint", [4, "1"]),
    ]


@pytest.mark.parametrize("runs_sql", [False, True])
@pytest.mark.parametrize(
    ("change", "status"),
    [
        ("claim_token = 1, lease_expires_at = now() + interval '1 day'", "processing"),
        ("cancel_requested = true", "cancelled"),
    ],
)
def test_a_step_is_fenced_by_its_claim(app, runs_sql, change, status):
    went_on = []

    @app.jobs.task
    def flow(ctx: Context) -> None:
        def step() -> None:
            write(ctx, 1)
            if runs_sql:
                ctx.session.flush()
            app.sql(f"UPDATE jobs SET {change}")

        try:
            ctx.step("late", step)
        except Exception:
            ctx.step("next", went_on.append, True)

    job = app.enqueue(flow)
    app.work()
    record = app.get(job)
    assert (record.status, record.steps, app.effects(), went_on) == (status, [], [], [])
