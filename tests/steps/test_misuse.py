"""What a handler with steps may not do, and what it is told."""

import pytest
from sqlalchemy import event, select, text, update

from sqla_queue import Context
from sqla_queue.handling import steps
from tests.support.app import Effect, Email, Order
from tests.support.steps import new_order, write

OUTSIDE = {
    "added a row of Effect": lambda ctx, order: write(ctx, 9),
    "changed a row of Order": lambda ctx, order: setattr(order, "receipts", 9),
    "deleted a row of Order": lambda ctx, order: ctx.session.delete(order),
    "wrote through": lambda ctx, order: ctx.session.execute(update(Order).values(receipts=9)),
    "wrote through ctx": lambda ctx, order: ctx.session.execute(
        text("/* why */ WITH new AS (INSERT INTO effects (number) VALUES (9)) SELECT 1")
    ),
    "enqueued or published": lambda ctx, order: ctx.session.publish("news"),
    "changed a setting": lambda ctx, order: ctx.session.execute(text("SET LOCAL app.tenant = 7")),
}


@pytest.mark.parametrize("what", OUTSIDE)
def test_a_write_outside_a_step_is_refused_if_a_step_follows(app, what):
    @app.jobs.task
    def flow(ctx: Context, order: Order) -> None:
        OUTSIDE[what](ctx, order)
        ctx.step("next", write, ctx, 1)

    job = app.enqueue(flow, new_order(app))
    app.work()
    record = app.get(job)
    assert record.status == "dead"
    assert what in record.last_error
    assert "before step 'next'" in record.last_error
    assert (app.effects(), app.sql("SELECT receipts FROM orders")) == ([], [0])


def test_reads_outside_a_step_and_the_applications_listeners_go_with_steps(app, work):
    commits = []

    @app.jobs.task
    def flow(ctx: Context, order: Order) -> None:
        event.listen(ctx.session, "after_commit", lambda _: commits.append(app.jobs))
        recent = select(Effect.number).cte("recent")
        ctx.session.execute(select(recent).with_for_update()).all()
        order.receipts = order.receipts
        ctx.step("one", write, ctx, 1)
        ctx.step("two", lambda: ctx.session.enqueue(follow_up) and None)

    @app.jobs.task
    def follow_up(ctx: Context) -> None:
        write(ctx, 2)

    app.enqueue(flow, new_order(app))
    work()
    assert (app.effects(), len(commits)) == ([1, 2], 2)


async def coroutine() -> None: ...


def in_savepoint(ctx):
    with ctx.session.begin_nested():
        ctx.step("a", list)


def across_a_checkpoint(ctx):
    for position in range(2):
        ctx.step("row", list)
        ctx.checkpoint(position)


def wrong_type() -> int:
    return "ten"


MISUSES = {
    "while another step is running": lambda ctx: ctx.step("a", ctx.step, "b", list),
    "Pass the function and its arguments": lambda ctx: ctx.step("a", 42),
    "A step's name must be": lambda ctx: ctx.step(list, list),
    "is async": lambda ctx: ctx.step("a", coroutine),
    "result of step 'a' does not fit its annotation": lambda ctx: ctx.step("a", wrong_type),
    "result of step 'a' cannot be written as JSON": lambda ctx: ctx.step("a", lambda: object()),
    "bytes as JSON, over the": lambda ctx: ctx.step("a", lambda: "x" * 2**21),
    "The checkpoint cannot be written": lambda ctx: ctx.checkpoint(object()),
    "Leave begin_nested()": in_savepoint,
    "position in the name": across_a_checkpoint,
    "cannot commit ctx.session": lambda ctx: ctx.step("a", ctx.session.commit),
    "must be a timedelta": lambda ctx: ctx.sleep("a", "1h"),
    "use ctx.step() for a plain function": lambda ctx: ctx.run("a", list),
    "limit of 5 steps": lambda ctx: [ctx.step("a", list) for _ in range(6)],
    "limit of 1 MiB": lambda ctx: [ctx.step("a", lambda: "x" * 2**19) for _ in range(2)],
}


def test_misuse_makes_the_job_dead_at_once_and_says_why(app, monkeypatch):
    monkeypatch.setattr(steps, "MOST_STEPS", 5)
    monkeypatch.setattr(steps, "MOST_BYTES", 2**20)

    @app.jobs.task
    def flow(ctx: Context, problem: str) -> None:
        try:
            MISUSES[problem](ctx)
        except Exception:
            write(ctx, 1)

    ids = app.enqueue_many(flow, [{"problem": each} for each in MISUSES])
    app.work()
    for problem, record in zip(MISUSES, map(app.get, ids), strict=True):
        assert (record.status, record.attempts) == ("dead", 1), problem
        assert problem in record.last_error
    assert app.effects() == []


def test_batches_and_rows_have_no_steps(app):
    @app.jobs.batch_task
    def many(ctx: Context, numbers: list[int]) -> None:
        ctx.step("a", list)

    @app.emails.handler
    def one(ctx: Context, email: Email) -> None:
        ctx.sleep("a", 1)

    ids = app.enqueue_many(many, [{"item": 1}, {"item": 2}])
    with app.Session.begin() as session:
        session.enqueue(Email())
    app.work()
    app.emails.worker(burst=True).run()
    assert app.counts() == {"dead": 2}
    assert "cannot have steps, as it is the handler of a batch" in app.get(ids[0]).last_error
    assert "handler of a RowQueue" in app.sql("SELECT queue_last_error FROM emails")[0]
