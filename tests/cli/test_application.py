"""Naming the application, and what is said when that or the database fails."""

import json
import subprocess
import sys
from pathlib import Path

import click
import pytest

from sqla_queue import ArgumentError
from sqla_queue.cli import main
from sqla_queue.cli.application import load_queues, split_off_queue
from sqla_queue.monitoring.formatting import format_duration
from sqla_queue.passwords import without_passwords
from sqla_queue.queries.parsing import duration_from_text

SOURCE = """
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import create_async_engine
from sqla_queue import JobQueue, RowQueue
from tests.support.app import Email, Job

print("Starting up")
engine = {make}({url!r}, echo=True)
jobs = JobQueue(Job, engine)
emails = RowQueue(Email, engine)
"""


@pytest.fixture
def write(cli):
    def write(path, text=None, url="postgresql+psycopg://", make="create_engine"):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(SOURCE.format(make=make, url=url) if text is None else text)

    yield write
    for name in [name for name in sys.modules if name.startswith(("store", "pkg"))]:
        del sys.modules[name]


def tables(*names):
    return [queue.table.name for queue in load_queues(names)]


@pytest.mark.parametrize(
    "name",
    [
        *("store:jobs", "store.py:jobs", "./store.py:jobs", "store.jobs", " store: jobs "),
        *("pkg.store:jobs", "pkg/store.py:jobs", "pkg/store:jobs", "pkg.store.jobs"),
        *("loose/store_two.py:jobs", "store_three:jobs"),
    ],
)
def test_spellings_of_one_queue(write, name):
    for path in ("store.py", "pkg/store.py", "loose/store_two.py", "src/store_three.py"):
        write(path)
    write("pkg/__init__.py", "")
    assert tables(name) == ["jobs"]


def test_a_bare_module_means_all_its_queues_and_none_counts_twice(write):
    write("store.py")
    assert tables("store", "store.py:jobs") == ["jobs", "emails"]


@pytest.mark.parametrize("value", ['"store:emails"', '["store:emails"]'])
def test_pyproject_names_it_for_subfolders_too(write, monkeypatch, value):
    write("store.py")
    write("pyproject.toml", f"\ufeff[tool.sqla-queue]\r\napp = {value}\r\n")
    write("docs/pyproject.toml", "[project]")
    monkeypatch.chdir("docs")
    assert tables() == ["emails"]
    monkeypatch.setenv("SQLA_QUEUE_APP", "store:jobs, store:emails")
    assert tables() == ["jobs", "emails"]


def test_with_a_configured_application_other_words_are_not_taken_for_it(write, monkeypatch):
    write("store.py")
    monkeypatch.setenv("SQLA_QUEUE_APP", "store:jobs")
    for word in ("store", "store.send", "mail:urgent", "12", "https://example.com/a"):
        queue, rest = split_off_queue([word])
        assert (queue.table.name, list(rest)) == ("jobs", [word])
    queue, rest = split_off_queue(["store:emails", "12"])
    assert (queue.table.name, list(rest)) == ("emails", ["12"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["status"], "Name the application"),
        (["show", "12"], "Name the application"),
        (["status", "stor:jobs"], "There is no module 'stor'"),
        (["status", "store:job"], "Did you mean store:jobs or store:emails?"),
        (["status", "store:engine"], "not a JobQueue or RowQueue"),
        (["status", "postgresql://ada:secret@localhost/shop"], "not a URL"),
        (["list", "store"], "several queues"),
        (["status", "store", "--interval", "soon"], "not a duration"),
        (["stats"], "No such command 'stats'. Did you mean status?"),
        (["xyzzy"], "No such command"),
        (["status", "store:Job"], "store:Job is a class, not"),
    ],
)
def test_a_mistake_gets_one_line(cli, write, words, message):
    write("store.py")
    last_line = cli(*words, code=2).stderr.removeprefix("Starting up\n")
    assert message in last_line
    assert last_line.count("\n") == 1
    assert "secret" not in last_line


def test_a_failed_import_names_the_line(cli, write):
    write("store.py", "import os\nimport not_installed")
    assert "store.py:2: ModuleNotFoundError" in cli.error("status", "store:jobs", code=1)
    assert "Traceback" in cli("--traceback", "status", "store:jobs", code=1).stderr


def test_an_absent_server_is_reported_without_the_password(cli, write, tmp_path):
    write("store.py", url=f"postgresql+psycopg://ada:secret@/shop?host={tmp_path}")
    output = cli("--traceback", "status", "store:jobs", code=1).output
    assert "Error: Cannot connect to the database" in output
    assert "secret" not in output


def test_missing_tables_are_reported_with_the_fix(cli, write, url):
    write("store.py", url=url.set(drivername="postgresql+psycopg").render_as_string(False))
    assert "Run the application's migrations" in cli("status", "store", code=1).stderr


def test_an_async_application_gets_clean_json_from_the_real_program(app, write):
    url = app.url.set(drivername="postgresql+asyncpg").render_as_string(False)
    write("store.py", url=url, make="create_async_engine")
    app.sql("INSERT INTO jobs (task) VALUES ('work')")
    ran = subprocess.run(
        [sys.executable, "-m", "sqla_queue", "cancel", "store:jobs", "1", "--json"],
        env={"PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
        text=True,
    )
    assert (ran.returncode, "Traceback" in ran.stderr) == (0, False)
    assert json.loads(ran.stdout)["count"] == 1
    assert app.counts() == {"cancelled": 1}


def test_every_command_has_help(cli):
    for name in main.list_commands(click.Context(main)):
        assert f"sqla-queue {name}" in cli(name, "--help").stdout.partition("Example")[2]


def test_commands_without_tables_load_neither_rich_nor_an_extra():
    program = (
        "import sys\n"
        "from sqla_queue.cli import main\n"
        "for name in 'dashboard enqueue health metrics pause worker'.split():\n"
        "    assert main.get_command(None, name)\n"
        "print({'rich', 'alembic', 'starlette', 'prometheus_client'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://ada:se@cr/et@db/shop",
        "host=db password='se cret' user=ada",
        "{'password': 'secret'}",
        "postgresql://db/shop?password=secret&user=ada",
        "failed to resolve host 'cret@db'",
    ],
)
def test_passwords_are_hidden(text):
    assert "cr" not in without_passwords(text)


@pytest.mark.parametrize(
    ("typed", "seconds"),
    {"30": 30, "30s": 30, " 5M ": 300, "1.5h": 5400, "7 days": 604_800, "1h 30m": 5400}.items(),
)
def test_durations(typed, seconds):
    assert duration_from_text(typed) == duration_from_text(format_duration(seconds)) == seconds


@pytest.mark.parametrize("typed", ["", "-5s", "1,5h", "1h30", "nan", "1e3", "2 months", "99999w"])
def test_doubtful_durations_are_refused(typed):
    with pytest.raises(ArgumentError):
        duration_from_text(typed)
