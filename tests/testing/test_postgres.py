"""A server of one's own."""

import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from sqlalchemy import NullPool, create_engine, make_url, text
from sqlalchemy.exc import OperationalError
from sqlalchemy.ext.asyncio import create_async_engine
from tenacity import retry, stop_after_delay, wait_fixed

from sqla_queue.testing.postgres import (
    PostgresServer,
    PostgresUnavailable,
    scratch_database,
    temporary_postgres,
)

eventually = retry(stop=stop_after_delay(30), wait=wait_fixed(0.02), reraise=True)


def ask(url, sql):
    with create_engine(url, poolclass=NullPool, isolation_level="AUTOCOMMIT").connect() as link:
        result = link.execute(text(sql))
        return result.scalar() if result.returns_rows else None


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def respelled(url, scheme):
    return url.set(drivername=scheme).render_as_string(hide_password=False)


@pytest.fixture(scope="module")
def server():
    with PostgresServer(settings={"work_mem": "7MB", "cluster_name": "it's a test"}) as server:
        yield server


@pytest.fixture(autouse=True)
def no_configured_url(monkeypatch):
    monkeypatch.delenv("SQLA_QUEUE_DATABASE_URL", raising=False)


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_url_works_with_sync_drivers(server, driver):
    assert ask(respelled(server.url, f"postgresql+{driver}"), "SHOW work_mem") == "7MB"


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
async def test_url_works_with_async_drivers(server, driver):
    engine = create_async_engine(respelled(server.url, f"postgresql+{driver}"), poolclass=NullPool)
    async with engine.connect() as connection:
        assert await connection.scalar(text("SHOW cluster_name")) == "it's a test"


def test_durability_is_on(server):
    for setting in ("fsync", "synchronous_commit", "full_page_writes"):
        assert ask(server.url, f"SHOW {setting}") == "on"


def test_other_users_are_kept_out(server):
    assert ask(server.url, "SHOW listen_addresses") == ""
    assert stat.S_IMODE(server.socket_directory.stat().st_mode) == 0o700
    with pytest.raises(OperationalError, match="password authentication failed"):
        ask(server.url.set(password="wrong"), "SELECT 1")


def test_programs_run_as_the_server_user_and_reach_the_server(server):
    assert int(server.run("id", "-u")) == server.data_directory.stat().st_uid != 0
    assert server.run("psql", "-Atc", "SHOW work_mem") == "7MB\n"
    with pytest.raises(PostgresUnavailable, match="division by zero"):
        server.run("psql", "-c", "SELECT 1 / 0")


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_data_survives_a_restart(server, mode):
    with scratch_database(server.url) as url:
        ask(url, "CREATE TABLE kept AS SELECT 7")
        logged = len(server.log())
        server.stop(mode)
        with pytest.raises(OperationalError):
            ask(url, "SELECT 1")
        server.start()
        assert ask(url, "TABLE kept") == 7
        assert ("automatic recovery" in server.log()[logged:]) == (mode == "immediate")


def test_standby_follows_and_can_be_promoted(server):
    with scratch_database(server.url) as url, server.standby() as standby:
        replica = standby.url.set(database=url.database)
        ask(url, "CREATE TABLE copied AS SELECT 7")
        assert eventually(ask)(replica, "TABLE copied") == 7
        with pytest.raises(PostgresUnavailable, match="read-only"), scratch_database(replica):
            pass
        ask(replica, "SELECT pg_promote()")
        assert ask(replica, "SELECT pg_is_in_recovery()") is False


def test_bad_setting_is_named_and_nothing_is_left():
    server = PostgresServer(settings={"no_such_setting": "1"})
    with pytest.raises(PostgresUnavailable, match="no_such_setting"), server:
        pass
    assert not server.socket_directory.exists()


@pytest.mark.parametrize("version", ["13", "19", "latest"])
def test_unsupported_version_is_refused(monkeypatch, version):
    monkeypatch.setenv("SQLA_QUEUE_POSTGRES_VERSION", version)
    with pytest.raises(PostgresUnavailable, match="from 14 to 18"):
        PostgresServer()


WRITER = """
import os
from sqlalchemy import create_engine, text
from sqla_queue.testing.postgres import temporary_postgres

before = dict(os.environ)
with temporary_postgres() as url, create_engine(url).begin() as connection:
    connection.execute(text("CREATE TABLE writable ()"))
assert os.environ == before
assert not os.path.exists(url.query["host"])
"""


@pytest.mark.parametrize("temporary_folder", ["private", "long, " * 20], ids=["private", "long"])
def test_awkward_environment_changes_nothing(tmp_path, temporary_folder):
    (tmp_path / temporary_folder).mkdir(mode=0o700)
    awkward = {
        "PGHOST": str(tmp_path),
        "PGHOSTADDR": "not an address",
        "PGPORT": "1",
        "PGDATA": str(tmp_path),
        "PGSERVICE": "missing",
        "PGOPTIONS": "-c default_transaction_read_only=on",
        "PGTARGETSESSIONATTRS": "standby",
        "LC_ALL": "xx_XX.missing",
        "TMPDIR": str(tmp_path / temporary_folder),
    }
    subprocess.run(
        [sys.executable, "-c", WRITER], env=os.environ | awkward, umask=0o077, check=True
    )


HOLDER = """
import os, sys, time
from sqla_queue.testing.postgres import PostgresServer

with PostgresServer() as server:
    server.spawn("sleep", "600")
    if os.fork() == 0:  # holds every inherited pipe open until the test is over
        os.setsid()
        sys.stdin.read()
        os._exit(0)
    print(server.socket_directory, flush=True)
    time.sleep(600)
"""


def start_holder(script):
    return psutil.Popen(
        [sys.executable, "-c", script],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_python_process(ending):
    with start_holder(HOLDER) as holder:
        folder = Path(holder.stdout.readline().strip())
        started = [p for p in holder.children(recursive=True) if p.cmdline() != holder.cmdline()]
        assert {"postgres", "sleep"} <= {process.name() for process in started}
        os.killpg(holder.pid, ending)

        @eventually
        def all_is_gone():
            assert not folder.exists()
            assert not list(filter(is_alive, started))

        all_is_gone()


def test_scratch_database_is_empty_and_dropped_while_in_use(server):
    with scratch_database(server.url) as url:
        assert ask(url, "SHOW server_encoding") == "UTF8"
        assert ask(url, "SELECT count(*) FROM pg_stat_user_tables") == 0
        connection = create_engine(url, poolclass=NullPool).connect()
    connection.invalidate()
    assert databases(server) == 1


def databases(server):
    return ask(server.url, "SELECT count(*) FROM pg_database WHERE NOT datistemplate")


@pytest.mark.parametrize(
    ("scheme", "template"),
    [
        ("postgres", " {}\n"),
        ("PostgreSQL", '"{}&dbname=postgres"'),
        ("postgresql+asyncpg", " '{}&ssl=prefer' "),
    ],
)
def test_configured_server_gets_a_scratch_database(server, monkeypatch, scheme, template):
    monkeypatch.setenv("SQLA_QUEUE_DATABASE_URL", template.format(respelled(server.url, scheme)))
    with temporary_postgres() as url:
        assert url.drivername == "postgresql+psycopg"
        assert ask(url, "SELECT current_database()").startswith("sqla_queue_scratch_")
        assert databases(server) == 2
    assert databases(server) == 1


def test_scratch_database_on_configured_server_is_dropped_after_sigkill(server, monkeypatch):
    monkeypatch.setenv("SQLA_QUEUE_DATABASE_URL", respelled(server.url, "postgresql"))
    script = (
        "from sqla_queue.testing.postgres import temporary_postgres\n"
        "with temporary_postgres(): print(flush=True); input()"
    )
    with start_holder(script) as holder:
        holder.stdout.readline()
        assert databases(server) == 2
        holder.kill()

    @eventually
    def it_is_dropped():
        assert databases(server) == 1

    it_is_dropped()


def refusal(monkeypatch, url, **options):
    monkeypatch.setenv("SQLA_QUEUE_DATABASE_URL", url)
    with pytest.raises(PostgresUnavailable) as raised, temporary_postgres(**options):
        pass
    assert "hunter2" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(
    "url",
    ["hunter2", "mysql://ada:hunter2@/db", "postgres://ada:x@hunter2@/db", "postgres://a:hunter2"],
)
def test_malformed_url_is_refused_without_its_password(monkeypatch, url):
    assert "must look like" in refusal(monkeypatch, url)


def test_failed_connection_is_explained_without_the_password(server, monkeypatch, tmp_path):
    wrong = respelled(server.url.set(password="hunter2"), "postgres")
    assert "authentication failed" in refusal(monkeypatch, wrong)
    absent = make_url("postgres:///db").set(query={"host": str(tmp_path), "password": "hunter2"})
    assert "Could not connect" in refusal(monkeypatch, respelled(absent, "postgres"))


def test_role_without_createdb_is_told_the_fix(server, monkeypatch):
    ask(server.url, "CREATE ROLE ada LOGIN PASSWORD 'hunter2'")
    url = respelled(server.url.set(username="ada", password="hunter2"), "postgres")
    assert 'ALTER ROLE "ada" CREATEDB' in refusal(monkeypatch, url)


def test_configured_server_of_another_version_is_refused(server, monkeypatch):
    other = 14 if server.version != 14 else 15
    url = respelled(server.url, "postgres")
    assert f"version {other} is needed" in refusal(monkeypatch, url, version=other)
