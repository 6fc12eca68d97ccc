from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import inspect
from sqlalchemy.ext.asyncio import AsyncSession

import sqla_queue
from sqla_queue import Abort, ArgumentError, LeaseLost, SchemaError
from tests.support.app import Email, Job
from tests.support.claiming import ids

ENDINGS = {
    "complete": sqla_queue.complete,
    "fail": lambda session, rows: sqla_queue.fail(session, rows, "no"),
    "release": sqla_queue.release,
    "heartbeat": sqla_queue.heartbeat,
}


def test_completed_rows_are_done_and_stay_readable(kind, session):
    added = kind.add(3)
    first, *rest = claimed = session.claim(kind.model, limit=3)
    session.commit()
    session.complete(first, result={"sent": 1})
    session.complete([*rest, *rest])
    session.commit()
    assert (ids(claimed), {kind.status(row) for row in claimed}) == (added, {"done"})
    assert [kind.get(key).result for key in added] == [{"sent": 1}, None, None]


def test_a_completed_job_moves_to_history_with_the_changes_made_to_it(jobs, app, session):
    jobs.add()
    [job] = session.claim(Job)
    job.tenant_id = 7
    session.complete(job)
    session.commit()
    assert app.sql("SELECT tenant_id FROM jobs_history") == [7]
    assert app.sql("SELECT id FROM jobs") == []
    assert job.task == "noop"


def test_a_completion_that_was_rolled_back_can_be_made_again(kind, session):
    [key] = kind.add()
    [row] = session.claim(kind.model)
    session.commit()
    session.complete(row)
    session.rollback()
    assert (kind.status(row), inspect(row).persistent) == ("processing", True)
    session.complete(row)
    session.commit()
    assert kind.get(key).status == "done"


def test_failures_back_off_and_end_dead(kind, session):
    [key] = kind.add(max_attempts=3)
    session.fail(session.claim(kind.model), ValueError("first"), backoff=0)
    [row] = session.claim(kind.model)
    session.fail(row, "second", backoff=60)
    assert (kind.status(row), session.claim(kind.model)) == ("pending", [])
    assert kind.queue.retry(session, key) == 1
    session.fail(session.claim(kind.model), "third")
    session.commit()
    record = kind.get(key)
    assert (record.status, record.attempts) == ("dead", 3)
    assert [entry.error for entry in record.errors] == ["ValueError: first", "second", "third"]


def test_abort_is_dead_at_once(kind, session):
    kind.add()
    [row] = session.claim(kind.model)
    session.fail(row, Abort("no such address"))
    assert kind.status(row) == "dead"


def test_release_keeps_the_place_in_line_and_costs_no_attempt(kind, session):
    first, second = kind.add(2)
    session.release(session.claim(kind.model))
    claimed = session.claim(kind.model)
    assert ids(claimed) == [first]
    session.release(claimed, delay=60)
    assert ids(session.claim(kind.model, limit=2)) == [second]
    assert kind.queue.get(session, first).attempts == 0


def test_heartbeat_renews_each_lease_by_its_own_length(kind, session):
    kind.add(3)
    claimed = [session.claim(kind.model, lease=hours * 3600)[0] for hours in (1, 2, 3)]
    session.complete(claimed[2])
    session.commit()
    kind.expire_leases()
    session.heartbeat(claimed)
    session.commit()
    left = [getattr(row, kind.c.lease_expires_at.name) - datetime.now(UTC) for row in claimed[:2]]
    assert [round(each / timedelta(hours=1)) for each in left] == [1, 2]


def test_heartbeat_tells_of_a_cancellation_which_then_ends_the_row(kind, app, session):
    added = kind.add(2)
    claimed = session.claim(kind.model, limit=2)
    session.commit()
    with app.Session.begin() as other:
        kind.queue.cancel(other, added)
    session.heartbeat(claimed)
    assert vars(claimed[0])[kind.c.cancel_requested.name] is True
    session.complete(claimed[0])
    session.release(claimed[1])
    assert [kind.status(row) for row in claimed] == ["cancelled"] * 2
    session.commit()
    assert [kind.get(key).status for key in added] == ["cancelled"] * 2


@pytest.mark.parametrize("reclaimer", ["another session", "the same session"])
def test_a_claim_that_was_taken_over_can_do_nothing(kind, app, session, reclaimer):
    [key] = kind.add()
    [stale] = session.claim(kind.model, claimed_by="me")
    session.commit()
    kind.expire_leases()
    with app.Session() as other:
        holder = other if reclaimer == "another session" else session
        [fresh] = holder.claim(kind.model, claimed_by="me")
        holder.commit()
        assert stale.id == key  # which reads the row again, and with it the new token
        for end in ENDINGS.values():
            with pytest.raises(LeaseLost) as lost:
                end(session, stale)
            assert lost.value.rows == [stale]
            session.rollback()
        assert kind.get(key).status == "processing"
        with pytest.raises(LeaseLost) as lost:
            holder.complete([stale, fresh])
        assert lost.value.rows == [stale]
        holder.commit()
    assert kind.get(key).status == "done"


def test_a_stale_copy_merged_into_a_session_does_not_get_its_claim_back(kind, app, session):
    [key] = kind.add()
    with app.Session(expire_on_commit=False) as first:
        [stale] = first.claim(kind.model)
        first.commit()
    kind.expire_leases()
    [fresh] = session.claim(kind.model)
    session.commit()
    with app.Session.begin() as other:
        other.merge(stale)
        with pytest.raises(LeaseLost):
            other.complete(stale)
    session.complete(fresh)
    assert kind.queue.get(session, key).attempts == 2


def test_a_row_ends_once(kind, session):
    kind.add()
    claimed = session.claim(kind.model)
    session.complete(claimed)
    for name in ("complete", "fail", "release"):
        with pytest.raises(LeaseLost, match="settled already"):
            ENDINGS[name](session, claimed)


def test_another_session_can_finish_a_row_and_saves_its_changes(rows, app):
    [key] = rows.add()
    with app.Session.begin() as session:
        [email] = session.claim(Email)
    email.status = "sent"
    with app.Session.begin() as session:
        session.complete(email)
    assert (rows.get(key).status, app.sql("SELECT status FROM emails")) == ("done", ["sent"])


def test_jobs_and_rows_can_end_in_one_call(jobs, rows, session):
    assert jobs.add() == rows.add()
    claimed = session.claim(Job) + session.claim(Email)
    session.complete(iter(claimed))
    session.complete([])
    assert (claimed[0].status, claimed[1].queue_status) == ("done", "done")


def test_a_row_may_be_deleted_as_it_is_completed(rows, app, session):
    rows.add(2)
    first, second = session.claim(Email, limit=2)
    session.delete(first)
    session.complete([first, second])
    session.delete(second)
    session.commit()
    assert app.sql("SELECT id FROM emails") == []


def test_a_row_enqueued_while_it_runs_runs_again(rows, app, session):
    [key] = rows.add()
    [email] = session.claim(Email)
    session.commit()
    with app.Session.begin() as other:
        other.enqueue(other.get(Email, key))
        assert other.claim(Email) == []
    session.complete(email)
    assert (email.queue_status, email.queue_attempts) == ("pending", 0)
    session.complete(session.claim(Email))
    assert email.queue_status == "done"


def test_only_claimed_instances_are_taken(rows, session):
    [key] = rows.add()
    for wrong in (session.get(Email, key), key, None, "1"):
        with pytest.raises(ArgumentError, match=r"did not come from claim\(\)"):
            session.complete(wrong)


def test_a_foreign_key_that_only_the_database_knows_never_cascades(jobs, app, session):
    done, dead, pending = jobs.add(3)
    app.sql("CREATE TABLE exports (job_id bigint REFERENCES jobs ON DELETE CASCADE)")
    app.sql("INSERT INTO exports SELECT id FROM jobs")
    first, second = session.claim(Job, limit=2)
    session.fail(second, Abort("dead"))
    session.commit()
    for delete in (
        lambda: session.complete(first),
        lambda: app.jobs.cancel(session, pending),
        lambda: app.jobs.discard(session, dead),
        app.work,
    ):
        with pytest.raises(SchemaError, match="exports has a foreign key to jobs"):
            delete()
        session.commit()
    assert app.sql("SELECT job_id FROM exports ORDER BY 1") == [done, dead, pending]


async def test_async_sessions_await_each_step(kind, async_app):
    added = kind.add(3)
    async with async_app.Session() as session:
        done, failed, released = claimed = await session.claim(kind.model, limit=3)
        await session.commit()
        await session.heartbeat(claimed)
        await session.complete(done)
        await session.fail(failed, "no", backoff=60)
        await session.release(released)
        assert [kind.status(row) for row in claimed] == ["done", "pending", "pending"]
        await session.commit()
    async with AsyncSession(async_app.engine) as session:
        claimed = await sqla_queue.claim(session, kind.model, limit=3)
        assert ids(claimed) == added[2:]
        await sqla_queue.complete(session, claimed)
        with pytest.raises(LeaseLost):
            await sqla_queue.complete(session, released)
