"""What became of the jobs of a schedule's ticks."""

from datetime import UTC, datetime, timedelta

import pytest

from sqla_queue import Abort
from sqla_queue.monitoring.states import last_run, schedule_badge, schedule_problem
from tests.flow.test_schedules import let_pass, listed
from tests.support.waiting import wait_until

HOUR = timedelta(hours=1)


def state(schedule, later=timedelta(0)):
    return schedule_badge(schedule, datetime.now(UTC) + later).text


def test_each_stored_schedule_knows_its_own_runs(app):
    @app.jobs.task
    def sync(number: int):
        if number % 5 == 0:
            raise Abort(f"Account {number} is closed")

    with app.Session.begin() as session:
        for number in range(12):  # enough to be ticked in bulk
            app.jobs.schedule(
                session, f"é{number:02}", sync, every=HOUR, arguments={"number": number}
            )
    assert {(state(each), last_run(each)) for each in listed(app)} == {("no runs yet", None)}
    for ticks in (1, 2):
        let_pass(app, HOUR)
        with app.jobs.worker():
            wait_until(lambda: sum(map(app.counts().get, ("done", "dead"), (0, 0))) == 12 * ticks)  # noqa: B023
    for number, schedule in enumerate(listed(app)):
        assert [app.get(run.id).payload for run in schedule.runs] == [{"number": number}] * 2
        assert schedule.runs[0].id > schedule.runs[1].id
        assert state(schedule) == ("succeeded" if number % 5 else "failing")
    assert [schedule_problem(each) for each in listed(app, failing=True, after="é00")] == [
        "Abort: Account 5 is closed",
        "Abort: Account 10 is closed",
    ]
    assert [each.name for each in listed(app, name="É1")] == ["é10", "é11"]


def test_a_cron_task_that_always_dies_is_failing(app):
    @app.jobs.task(cron="* * * * * *")
    def prune():
        raise Abort("No disk")

    with app.jobs.worker():
        wait_until(lambda: state(listed(app)[0]) == "failing")
    assert last_run(listed(app)[0]) is not None


@pytest.mark.parametrize("is_stored", [True, False])
def test_runs_on_request_count_and_only_the_latest_are_kept(app, is_stored):
    errors = []

    @app.jobs.task(**{} if is_stored else {"cron": "0 3 29 2 *"})
    def prune():
        if errors:
            raise errors.pop()

    def run(times=1):
        with app.Session.begin() as session:
            if is_stored:
                app.jobs.schedule(session, "prune", prune, every=HOUR)
            return [app.jobs.run_schedule(session, "prune").id for _ in range(times)]

    jobs = run(11)
    [waiting] = listed(app)
    assert [each.id for each in waiting.runs] == jobs[:0:-1]
    assert (state(waiting), state(waiting, HOUR)) == ("under way", "not started")
    assert last_run(waiting) is None
    app.work()
    assert state(listed(app)[0]) == "succeeded"
    app.sql("DELETE FROM jobs_history")
    assert state(listed(app)[0]) == "unknown"
    errors.append(OSError("No disk"))
    run()
    app.work()
    assert state(listed(app)[0]) == "retrying"
