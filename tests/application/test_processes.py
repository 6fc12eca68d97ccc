"""A factory and a lifespan under `sqla-queue worker`."""

import signal
from collections import defaultdict

import pytest

from tests.application.factory import record
from tests.faults.processes import Command
from tests.support.waiting import wait_until


@pytest.fixture
def worker(app, tmp_path):
    commands = []

    def start(*options):
        arguments = ["worker", "tests.application.factory:create_jobs()", *options]
        commands.append(Command(arguments, app.url, tmp_path, tmp_path / "log", {}))
        return commands[-1]

    yield start
    for command in commands:
        command.close()


def notes_by_process(folder):
    notes = defaultdict(list)
    for pid, words in map(str.split, (folder / "notes").read_text().splitlines()):
        notes[int(pid)].append(words)
    return notes


@pytest.mark.parametrize(
    "option", ["--max-jobs=1", pytest.param("--reload", marks=pytest.mark.slow)]
)
def test_each_process_calls_the_factory_and_has_its_lifespan(app, worker, tmp_path, option):
    app.enqueue(record)
    command = worker(option)
    [pid] = wait_until(app.effects)
    command.signal(signal.SIGTERM)
    assert command.exit_code() == 0
    assert notes_by_process(tmp_path)[pid] == ["set-up", "job", "clean-up"]


def test_a_replacement_whose_lifespan_fails_stops_the_supervisor(app, worker, tmp_path):
    command = worker("--processes=1").started()
    (tmp_path / "no-key").touch()
    [child] = command.children()
    child.kill()
    assert command.exit_code() == 1
    last_line = command.output.splitlines()[-1]
    assert last_line == "Error: The lifespan has failed: LookupError: the API key is missing"
    assert "in process_id" in command.output  # the traceback
    assert len(notes_by_process(tmp_path)) == 2


@pytest.mark.slow
def test_a_failed_clean_up_does_not_start_a_burst_again(worker, tmp_path):
    (tmp_path / "no-flush").touch()
    command = worker("--processes=1", "--burst")
    assert command.exit_code() == 1
    assert "could not be flushed" in command.output.splitlines()[-1]
    assert list(notes_by_process(tmp_path).values()) == [["set-up", "clean-up"]]
