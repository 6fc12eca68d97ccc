import os
import signal

import psutil
import pytest
from sqlalchemy import text

from tests.faults.processes import is_gone
from tests.support.app import Order
from tests.support.waiting import wait_until


def numbers(count):
    return [{"number": number} for number in range(count)]


@pytest.mark.slow
def test_killed_child_is_replaced_and_its_jobs_run_before_their_lease_ends(
    app, tasks, run, traces, open_gate
):
    job = app.enqueue(tasks.gated, 1)
    supervisor = run("worker", "--processes", 1, "--lease", 600, "--burst")
    [first] = wait_until(lambda: traces("gated1"))
    os.kill(first, signal.SIGKILL)
    open_gate()

    assert supervisor.exit_code() == 0
    assert app.get(job).attempts == 2
    assert app.effects() == [1]
    assert f"Process {first} died" in supervisor.output
    assert app.sql("SELECT name FROM jobs_registry WHERE kind = 'worker'") == []


@pytest.mark.parametrize("holds_gil", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_hard_timeout_is_recorded_and_costs_the_neighbours_nothing(
    app, tasks, run, traces, open_gate, holds_gil
):
    neighbour = app.enqueue(tasks.gated, 1)
    supervisor = run("worker", "--processes", 1, "--burst")
    wait_until(lambda: traces("gated1"))
    culprit = app.enqueue(tasks.overrun, holds_gil)
    wait_until(lambda: app.get(culprit).status == "dead")
    open_gate()

    assert supervisor.exit_code() == 0
    assert "TimeoutError: Timed out after 0.2 seconds" in app.get(culprit).last_error
    assert f"Job {culprit} (overrun) is dead: TimeoutError" in supervisor.output
    spared = app.get(neighbour)
    assert (spared.status, spared.attempts, spared.last_error) == ("done", 1, None)
    assert app.effects() == [1]


def test_job_that_kills_its_process_ends_dead_and_its_neighbours_do_not(app, tasks, run):
    poison = app.enqueue(tasks.poison)
    app.enqueue_many(tasks.bystander, numbers(3))

    assert run("worker", "--processes", 1, "--burst").exit_code() == 0
    assert "died of signal 9 (SIGKILL)" in app.get(poison).last_error
    assert (app.get(poison).status, app.get(poison).attempts) == ("dead", 2)
    assert app.effects() == [0, 1, 2]


@pytest.mark.slow
def test_child_is_recycled_after_so_many_jobs(app, tasks, run):
    jobs = app.enqueue_many(tasks.write, numbers(5))

    assert run("worker", "--max-jobs", 3, "--concurrency", 1, "--burst").exit_code() == 0
    pids = [app.get(job).result for job in jobs]
    assert [pids.count(pid) for pid in dict.fromkeys(pids)] == [3, 2]
    assert {app.get(job).attempts for job in jobs} == {1}


@pytest.mark.slow
def test_child_that_outgrows_its_memory_is_replaced_while_its_last_job_runs_on(
    app, tasks, run, traces, open_gate
):
    slow = app.enqueue(tasks.gated, 1)
    app.enqueue(tasks.leak, 250)
    run("worker", "--max-memory", "250 mb", "--grace", 0).started(2)
    later = app.enqueue(tasks.write, 2)
    wait_until(lambda: app.get(later).status == "done")
    open_gate()
    wait_until(lambda: app.get(slow).status == "done")

    assert traces("gated1") == [app.get(slow).result] != [app.get(later).result]


def test_children_hand_back_their_jobs_and_exit_when_the_supervisor_is_killed(
    app, tasks, run, traces
):
    job = app.enqueue(tasks.gated, 1)
    supervisor = run("worker", "--processes", 1, "--lease", 600)
    wait_until(lambda: traces("gated1"))
    [child] = supervisor.children()
    supervisor.signal(signal.SIGKILL)

    wait_until(lambda: is_gone(child))
    assert (app.get(job).status, app.get(job).attempts) == ("pending", 0)


@pytest.mark.slow
@pytest.mark.skipif(not psutil.LINUX, reason="SIGIO ends a process only on Linux")
def test_child_that_holds_the_gil_dies_with_the_supervisor(app, tasks, run, traces):
    app.enqueue(tasks.crunch, 600)
    supervisor = run("worker", "--processes", 1, "--lease", 1)
    wait_until(lambda: traces("crunch"))
    wait_until(lambda: app.sql("SELECT lease_expires_at > started_at + '2 s' FROM jobs")[0])
    [child] = supervisor.children()
    supervisor.signal(signal.SIGKILL)

    wait_until(lambda: is_gone(child))


@pytest.mark.slow
def test_one_ctrl_c_to_the_whole_group_lets_jobs_finish(app, tasks, run, traces, open_gate):
    job = app.enqueue(tasks.gated, 1)
    supervisor = run("worker", "--processes", 2).started(2)
    wait_until(lambda: traces("gated1"))
    os.killpg(supervisor.pid, signal.SIGINT)
    supervisor.said(" has stopped. ")
    open_gate()

    assert supervisor.exit_code() == 0
    assert (app.get(job).status, len(traces("gated1"))) == ("done", 1)
    assert "WARNING" not in supervisor.output


@pytest.mark.slow
def test_child_that_cannot_stop_is_killed_and_its_job_handed_back(app, tasks, run, traces):
    job = app.enqueue(tasks.crunch, 600)
    supervisor = run("worker", "--processes", 1, "--grace", 0)
    wait_until(lambda: traces("crunch"))
    supervisor.signal(signal.SIGTERM)

    assert supervisor.exit_code() == 0
    assert (app.get(job).status, app.get(job).attempts) == ("pending", 0)


@pytest.mark.slow
def test_sigterm_while_children_start_leaves_nothing_behind(app, tasks, run):
    app.enqueue_many(tasks.write, numbers(20))
    supervisor = run("worker", "--processes", 2)
    children = wait_until(supervisor.children)
    os.killpg(supervisor.pid, signal.SIGTERM)

    assert supervisor.exit_code() == 0
    assert all(map(is_gone, children))
    assert "processing" not in app.counts()
    assert "Traceback" not in supervisor.output


@pytest.mark.slow
def test_supervisor_exits_non_zero_if_its_workers_cannot_start(app, run):
    app.sql("DROP TABLE jobs_registry")
    supervisor = run("worker", "--processes", 1)

    assert supervisor.exit_code() == 1
    assert "alembic upgrade head" in supervisor.output


@pytest.mark.parametrize("count", [2_000, pytest.param(100_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kills_one", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.timeout(900)
def test_four_processes_write_each_effect_exactly_once(app, tasks, run, count, kills_one):
    app.enqueue_many(tasks.write, numbers(count))
    workers = [run("worker", "--burst", "--lease", 2 if kills_one else 30) for _ in range(4)]
    if kills_one:
        wait_until(lambda: app.sql("SELECT max(id) > :part FROM effects", part=count // 4)[0], 600)
        busy_pid = text(
            "SELECT split_part(claimed_by, ':', 2)::int FROM jobs WHERE status = 'processing' "
            "LIMIT 1 FOR UPDATE SKIP LOCKED"
        )
        with app.engine.begin() as connection:  # the lock keeps the victim from finishing first
            victim = wait_until(lambda: connection.scalar(busy_pid))
            os.kill(victim, signal.SIGKILL)
        workers = [each for each in workers if each.pid != victim]

    assert {each.exit_code(800) for each in workers} == {0}
    assert app.effects() == list(range(count))
    assert app.sql("SELECT count(*) FROM jobs") == [0]
    [most_attempts] = app.sql("SELECT max(attempts) FROM jobs_history")
    assert most_attempts > 1 if kills_one else most_attempts == 1


def test_waiting_for_a_row_does_not_count_towards_the_hard_timeout(app, tasks, run):
    with app.Session.begin() as session:
        session.add(order := Order())
        job = session.enqueue(tasks.take_turns, order)
    waited = """
        SELECT 1 FROM pg_stat_activity WHERE datname = current_database()
        AND wait_event_type = 'Lock' AND query_start < now() - interval '2 s'
    """
    with app.Session.begin() as session:
        session.get(Order, 1, with_for_update=True)
        supervisor = run("worker", "--processes", 1, "--burst")
        wait_until(lambda: app.sql(waited))

    assert supervisor.exit_code() == 0
    assert (app.get(job.id).status, app.get(job.id).errors) == ("done", [])


def test_increments_of_one_row_add_up_across_processes(app, tasks, run, traces):
    app.sql("INSERT INTO orders VALUES (1, '', 0)")
    supervisor = run("worker", "--processes", 4).started(4)
    with app.Session.begin() as session:
        session.enqueue_many(tasks.increment, [{"order": session.get(Order, 1)}] * 1000)
    own = 0
    while app.counts() != {"done": 1000}:
        app.sql("UPDATE orders SET receipts = receipts + 1")
        own += 1

    assert app.sql("SELECT receipts FROM orders") == [1000 + own]
    assert app.sql("SELECT max(attempts) FROM jobs_history") == [1]
    assert len(traces("increment")) <= 1200
    assert len(set(traces("increment"))) > 1, supervisor.output
