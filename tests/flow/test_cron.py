"""Cron: each tick once, across workers, restarts, clock steps and daylight saving."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from sqla_queue import Context, DefinitionError, JobQueue
from sqla_queue.schedules.timing import Crontab
from tests.support.app import Job
from tests.support.waiting import wait_until

BERLIN = ZoneInfo("Europe/Berlin")


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def ticks_after_visits(app, visits, **schedule):
    """Let a fresh worker's cron call look at each of these times."""
    jobs = JobQueue(Job, app.engine)
    jobs.task(name="tick", **schedule)(lambda: None)
    (cron,) = jobs._definition.crons.values()
    with app.engine.begin() as connection:
        for now in visits:
            cron.advance_to(connection, now)
    return app.sql("SELECT run_at FROM jobs ORDER BY id")


def every_ten_minutes(start, hours):
    return [utc(start) + timedelta(minutes=10 * n, seconds=1) for n in range(6 * hours + 1)]


def test_each_tick_runs_once_across_workers(app):
    ticks = []

    @app.jobs.task(cron="* * * * * *", backoff=0.01)
    def tick(ctx: Context):
        assert ctx.attempt > 1
        ticks.append(ctx.tick)

    with app.jobs.worker(), app.jobs.worker(), app.jobs.worker():
        wait_until(lambda: len(ticks) >= 3)
    ticks.sort()
    assert ticks == [ticks[0] + timedelta(seconds=n) for n in range(len(ticks))]


def test_new_schedule_owes_nothing_and_a_restart_repeats_nothing(app):
    daily = {"cron": "0 3 * * *"}
    assert ticks_after_visits(app, [utc("2030-01-01 12:00")], **daily) == []
    for _ in range(2):
        ticks = ticks_after_visits(app, [utc("2030-01-02 03:00:05")], **daily)
        assert ticks == [utc("2030-01-02 03:00")]


def test_weeks_of_downtime_are_caught_up_with_one_run(app):
    visits = [utc("2030-01-01 12:00"), utc("2030-02-01 12:30")]
    assert ticks_after_visits(app, visits, cron="0 * * * *") == [utc("2030-02-01 12:00")]


def test_clock_set_back_repeats_no_tick(app):
    visits = [utc(f"2030-01-01 {time}") for time in ("11:59", "12:00:01", "11:58", "12:00:02")]
    assert ticks_after_visits(app, visits, cron="0 * * * *") == [utc("2030-01-01 12:00")]


def test_changed_expression_does_not_catch_up(app):
    ticks_after_visits(app, [utc("2030-01-01 04:00")], cron="0 3 * * *")
    assert ticks_after_visits(app, [utc("2030-01-01 12:00")], cron="0 9 * * *") == []


@pytest.mark.parametrize(
    ("night", "expected"),
    [("2030-03-30 23:00", "2030-03-31 01:00"), ("2030-10-26 23:00", "2030-10-27 00:30")],
    ids=["skipped hour", "repeated hour"],
)
def test_fixed_time_fires_once_when_the_clocks_change(app, night, expected):
    ticks = ticks_after_visits(app, every_ten_minutes(night, 5), cron="30 2 * * *", timezone=BERLIN)
    assert ticks == [utc(expected)]


@pytest.mark.parametrize("night", ["2030-03-30 23:00", "2030-10-26 23:00"])
def test_wildcard_keeps_its_cadence_when_the_clocks_change(app, night):
    visits = every_ten_minutes(night, 5)
    ticks = ticks_after_visits(app, visits, cron="*/30 * * * *", timezone="europe/berlin ")
    assert ticks == [utc(night) + timedelta(minutes=30 * n) for n in range(1, 11)]


@pytest.mark.parametrize("spelling", ["0 0 * * 0", " 0  0 * *\tSUN ", "0 0 * * sun", "@Weekly"])
def test_spellings_mean_the_same(app, spelling):
    visits = [utc("2030-01-01 00:00"), utc("2030-01-07 00:00")]
    assert ticks_after_visits(app, visits, cron=spelling) == [utc("2030-01-06 00:00")]


@pytest.mark.parametrize(
    ("spelling", "meaning"),
    [
        ("0 8 * * SAT-SUN", "0 8 * * 0,6"),
        ("0 0 ? * MON", "0 0 * * 1"),
        ("0 0 0 15 * ?", "0 0 15 * *"),
        ("0 22-2 * * fri-mon", "0 0,1,2,22,23 * * 0,1,5,6"),
        ("0 21-3/2 * * 7-2", "0 1,3,21,23 * * 0,1,2"),
        ("0 0 30-2 November-Feb *", "0 0 1,2,30,31 1,2,11,12 *"),
        ("0 0 * * Tues,Thursday#2", "0 0 * * 2,4#2"),
    ],
)
def test_spellings_of_other_schedulers(spelling, meaning):
    given, meant = Crontab.parse(spelling, "UTC"), Crontab.parse(meaning, "UTC")
    moment = utc("2030-01-01 00:00")
    for _ in range(50):
        assert given.next_after(moment) == (moment := meant.next_after(moment))


def test_catching_up_in_the_repeated_hour_runs_the_tick_of_today(app):
    visits = [utc("2030-10-26 12:00"), utc("2030-10-27 01:10")]
    ticks = ticks_after_visits(app, visits, cron="30 2 * * *", timezone=BERLIN)
    assert ticks == [utc("2030-10-27 00:30")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cron": "61 * * * *"}, "Bad minute"),
        ({"cron": "0 25-2 * * *"}, "Bad hour"),
        ({"cron": "0 0 * * MONKEY"}, "Bad day-of-week"),
        ({"cron": "* * *"}, "Wrong number of fields"),
        ({"cron": "0 0 30 2 *"}, "Bad cron expression"),
        ({"cron": "0 3 * * *", "timezone": "Berlin"}, "Unknown time zone"),
        ({"timezone": "UTC"}, "goes with cron"),
    ],
)
def test_bad_schedule_is_an_error_at_definition(app, options, message):
    with pytest.raises(DefinitionError, match=message):
        app.jobs.task(name="tick", **options)(lambda: None)
    assert app.jobs.tasks == {}


def test_cron_task_cannot_need_arguments(app):
    with pytest.raises(DefinitionError, match="no arguments"):
        app.jobs.task(name="tick", cron="@daily")(lambda day: None)


@pytest.mark.parametrize(
    ("cron", "day", "expected"),
    [
        ("15 30 2 * * *", "2030-10-27", ["00:30:15"]),
        ("15,45 30 2 * * *", "2030-10-27", ["00:30:15", "00:30:45"]),
        ("15 30 2 * * *", "2030-03-31", ["01:00:15"]),
        ("15 30 * * * *", "2030-10-27", ["00:30:15", "01:30:15", "02:30:15"]),
    ],
)
def test_a_field_for_seconds_follows_the_same_rule_when_the_clocks_change(cron, day, expected):
    schedule, ticks = Crontab.parse(cron, BERLIN), []
    moment, end = utc(f"{day} 00:00"), utc(f"{day} 03:00")
    while (moment := schedule.next_after(moment)) < end:
        ticks.append(moment)
    assert ticks == [utc(f"{day} {time}") for time in expected]
    assert schedule.advance(utc(f"{day} 00:00"), end)[0] == ticks[-1:]


@pytest.mark.parametrize("night", ["2030-04-06 12:00", "2030-10-05 12:00"])
@pytest.mark.parametrize(
    ("cron", "minutes", "hours"),
    [("*/20 2 * * *", (0, 20, 40), [2]), ("45 * * * *", [45], range(24))],
)
def test_wildcard_follows_clocks_that_change_by_half_an_hour(night, cron, minutes, hours):
    zone = ZoneInfo("Australia/Lord_Howe")
    moments = [utc(night) + timedelta(minutes=5 * n) for n in range(72)]
    walls = {each: each.astimezone(zone) for each in moments}
    due = [each for each, wall in walls.items() if wall.minute in minutes and wall.hour in hours]
    schedule = Crontab.parse(cron, zone)
    for now in (each + timedelta(minutes=2) for each in moments):
        if later := [each for each in due if each > now]:
            assert schedule.next_after(now) == later[0]
        if missed := [each for each in due if each < now]:
            assert schedule.advance(utc(night), now)[0] == missed[-1:]
