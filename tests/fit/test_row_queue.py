import threading

import pytest
from sqlalchemy import true

from sqla_queue import Abort, ArgumentError, AsyncContext, Context, RowQueue, Worker
from tests.support.app import Effect, Email
from tests.support.claiming import Rows
from tests.support.waiting import wait_until


@pytest.fixture
def rows(app):
    return Rows(app)


def test_only_enqueued_rows_are_worked_beside_jobs_in_one_worker(app, rows):
    @app.emails.handler
    def deliver(ctx: Context, email: Email):
        email.status = "sent"
        ctx.session.enqueue(record, email.id)

    @app.jobs.task
    def record(ctx: Context, number: int):
        ctx.session.add(Effect(number=number))

    app.sql("INSERT INTO emails (region, status) VALUES ('eu', 'draft')")
    added = rows.add(2)
    Worker(app.emails, app.jobs, burst=True).run()
    assert app.effects() == added
    assert app.sql("SELECT status FROM emails ORDER BY id") == ["draft", "sent", "sent"]
    assert rows.get(1) is None


async def test_an_async_handler_changes_its_row(app, async_app, rows):
    emails = RowQueue(Email, async_app.engine)

    @emails.handler
    async def deliver(ctx: AsyncContext, email: Email):
        email.status = "sent"

    rows.add()
    async with emails.worker(burst=True):
        pass
    assert app.sql("SELECT status || ' ' || queue_status FROM emails") == ["sent done"]


def test_dead_rows_are_retried_or_leave_the_queue_but_never_the_table(app, rows):
    @app.emails.handler
    def deliver(email: Email):
        email.status = "sent"
        raise Abort("no")

    first, second = rows.add(2)
    app.emails.worker(burst=True).run()
    with app.Session.begin() as session:
        assert app.emails.retry(session, str(first)) == 1
        assert app.emails.discard(session, where=true()) == 1
    assert (rows.get(first).status, rows.get(second)) == ("pending", None)
    assert app.sql("SELECT status FROM emails") == ["draft", "draft"]


def test_a_row_enqueued_while_its_handler_runs_is_handled_again(app, rows):
    seen, go_on = [], threading.Event()

    @app.emails.handler
    def deliver(email: Email):
        seen.append(email.region)
        go_on.wait()

    [key] = rows.add()
    with app.emails.worker():
        wait_until(lambda: seen)
        with app.Session.begin() as session:
            email = session.get(Email, key)
            email.region = "us"
            session.enqueue(email)
        go_on.set()
        wait_until(lambda: rows.get(key).status == "done")
    assert seen == ["", "us"]


@pytest.mark.parametrize("flushes", [False, True])
def test_a_handler_may_delete_its_row(app, rows, flushes):
    @app.emails.handler
    def deliver(ctx: Context, email: Email):
        ctx.session.add(Effect(number=email.id))
        ctx.session.delete(email)
        if flushes:
            ctx.session.flush()

    added = rows.add()
    with app.emails.worker():
        wait_until(lambda: not app.sql("SELECT id FROM emails"))
    assert app.effects() == added


def test_a_key_of_the_wrong_type_is_refused_and_the_transaction_lives(app, rows):
    [key] = rows.add()
    with app.Session() as session:
        for wrong in ("abc", "1,2", 1.5, (1, 2), None, 2**40):
            with pytest.raises(ArgumentError):
                app.emails.get(session, wrong)
            with pytest.raises(ArgumentError):
                app.emails.cancel(session, [wrong])
        assert app.emails.cancel(session, [999, f" {key} "]) == 1


def test_bad_options_for_a_row_are_refused(app):
    with app.Session() as session:
        with pytest.raises(ArgumentError, match="Unknown enqueue option 'queue'"):
            session.enqueue(Email(), queue="mail")
        assert not session.new
