"""`drain()` ticks schedules as it moves the clock."""

from datetime import UTC, timedelta

import pytest

from sqla_queue import Context
from sqla_queue.testing import drain

HOUR, DAY = timedelta(hours=1), timedelta(days=1)


@pytest.fixture
def session(app):
    with app.Session() as session:
        yield session


def test_ticks_and_delayed_jobs_come_in_order_across_calls(app, session):
    seen = []
    note = app.jobs.task(name="note")(lambda text: seen.append(text))
    app.jobs.schedule(session, "a", note, every=HOUR, arguments={"text": "a"})
    session.enqueue(note.using(delay=1.5 * HOUR), "delayed")
    drain(session, app.jobs, advance=2 * HOUR)
    assert seen == ["a", "delayed", "a"]

    session.commit()
    app.jobs.schedule(session, "b", note, every=1.25 * HOUR, arguments={"text": "b"})
    assert drain(session, app.jobs, advance=0.75 * HOUR) == []
    drain(session, app.jobs, advance=0.5 * HOUR)
    assert seen[3:] == ["a", "b"]
    assert drain(session, app.jobs, advance=DAY, schedules=False) == []


async def test_cron_tasks_tick_on_request_and_see_their_dates(app, async_app):
    jobs, ticks = async_app.jobs, {"declared": [], "stored": []}

    @jobs.task(cron="0 3 * * *")
    def nightly(ctx: Context, kind: str = "declared"):
        ticks[kind].append(ctx.tick.astimezone(UTC))

    async with async_app.Session() as session:
        assert await drain(session, jobs, advance=2.5 * DAY) == []
        await jobs.schedule(session, "s", nightly, cron="30 4 * * *", arguments={"kind": "stored"})
        for _ in range(3):
            assert len(await drain(session, jobs, advance=DAY, schedules=True)) == 2
    for kind, time in (("declared", "03:00"), ("stored", "04:30")):
        assert ticks[kind] == [ticks[kind][0] + n * DAY for n in range(3)]
        assert f"{ticks[kind][0]:%H:%M}" == time
