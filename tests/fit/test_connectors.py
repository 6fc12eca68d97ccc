"""Engines that connect in a way of their own: on one event loop, by another driver, over TLS."""

import asyncio
import os
import shutil
import socket
import ssl
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path

import asyncpg
import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.exc import OperationalError
from sqlalchemy.ext.asyncio import create_async_engine

from sqla_queue import AsyncContext, Context, DefinitionError, JobQueue, listen
from sqla_queue.connections.trust import roots_of
from sqla_queue.monitoring.sessions import open_session
from sqla_queue.testing.postgres import PostgresServer
from tests.chaos.proxy import Proxy
from tests.support.app import App, Base, Effect, Job
from tests.support.stand_ins import Connector
from tests.support.waiting import PATIENCE


def queue_on(app, engine):
    """A queue with one job of each kind of handler waiting."""
    jobs = JobQueue(Job, engine)

    @jobs.task
    async def write(ctx: AsyncContext):
        ctx.session.add(Effect(number=await ctx.session.scalar(text("SELECT 1"))))

    app.enqueue(write)
    app.enqueue(jobs.task(name="plain")(lambda: None))
    return jobs


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
async def test_worker_runs_on_a_connector_that_is_tied_to_the_callers_loop(app, driver, caplog):
    creator = Connector(app.url, driver).connect_async
    engine = create_async_engine(f"postgresql+{driver}://", async_creator=creator)
    async with queue_on(app, engine).worker(burst=True):
        pass

    assert (app.counts(), app.effects(), caplog.text) == ({"done": 2}, [1], "")


@pytest.mark.parametrize("made", ["on first use", "by the lifespan"])
def test_worker_runs_on_a_connector_that_is_made_later(app, made):
    connectors = []

    async def connect():
        if not connectors:
            connectors.append(Connector(app.url))
        return await connectors[0].connect_async()

    jobs = queue_on(app, create_async_engine("postgresql+asyncpg://", async_creator=connect))
    if made == "by the lifespan":

        @jobs.lifespan
        @asynccontextmanager
        async def lifespan():
            connectors.append(Connector(app.url))
            yield

    jobs.worker(burst=True).run()
    assert (app.counts(), app.effects()) == ({"done": 2}, [1])


async def test_a_password_function_may_be_tied_to_a_loop(app):
    connector = Connector(app.url)

    async def password():
        connector.check_loop()
        return app.url.password

    url = app.url.set(drivername="postgresql+asyncpg")
    engine = create_async_engine(url, connect_args={"password": password})
    async with listen(engine, "orders") as events:
        app.sql("NOTIFY orders, '1'")
        assert (await events.get(PATIENCE)).payload == 1


async def test_services_keep_the_connectors_settings_and_work_while_its_loop_is_blocked(app):
    app.sql("CREATE SCHEMA shop")
    Base.metadata.create_all(app.engine.execution_options(schema_translate_map={None: "shop"}))
    connector = Connector(app.url)

    async def connect():
        connection = await connector.connect_async()
        await connection.execute("SET search_path = shop")
        return connection

    jobs = JobQueue(Job, create_async_engine("postgresql+asyncpg://", async_creator=connect))
    renewals = set()

    @jobs.task(name="block")
    async def block():
        if not renewals:  # lets every service connect
            renewals.add(None)
            while len(renewals) < 3:
                renewals.update(app.sql("SELECT lease_expires_at FROM shop.jobs"))
                await asyncio.sleep(0.02)
        give_up_at = time.monotonic() + PATIENCE
        while len(renewals) < 5 and time.monotonic() < give_up_at:
            renewals.update(app.sql("SELECT lease_expires_at FROM shop.jobs"))
            time.sleep(0.02)

    app.sql("INSERT INTO shop.jobs (task) VALUES ('block')")
    async with jobs.worker(burst=True, lease=0.6):
        pass
    assert len(renewals) == 5


def test_another_driver_is_refused_and_left_as_it_was(app):
    with Proxy(app.url) as proxy:
        engine = create_engine(proxy.url.set(drivername="postgresql+pg8000"))
        for use in (lambda: JobQueue(Job, engine), lambda: listen(engine, "orders")):
            with pytest.raises(DefinitionError, match="this engine uses pg8000"):
                use()
        with engine.connect() as connection:
            assert connection.scalar(text("SELECT 1")) == 1
        engine.dispose()


def test_an_asyncpg_that_is_too_old_is_refused(app, monkeypatch):
    monkeypatch.setattr(asyncpg, "__version__", "0.28.0")
    with pytest.raises(DefinitionError, match=r"0\.29 or later"):
        JobQueue(Job, create_async_engine(app.url.set(drivername="postgresql+asyncpg")))


def certify(folder, name):
    """Make a certificate for 127.0.0.1 that is its own authority."""
    request = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -days 2"
    subject = f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
    command = f"openssl {request} {subject} -keyout {name}.key -out {name}.crt"
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / f"{name}.crt"


@pytest.fixture(scope="module")
def tls():
    """An application on a server that speaks TLS, and that server's certificate."""
    with PostgresServer(settings={"fsync": "off"}) as server:
        certificate, owner = certify(server.data_directory, "server"), server.data_directory.stat()
        os.chown(certificate.with_suffix(".key"), owner.st_uid, owner.st_gid)
        with socket.create_server(("127.0.0.1", 0)) as free:
            server.port = free.getsockname()[1]
        server.stop()
        server.settings |= {"ssl": "on", "listen_addresses": "127.0.0.1"}
        server.settings["ssl_ca_file"] = certificate.name
        rules = server.data_directory / "pg_hba.conf"
        rules.write_text(f"hostssl all certified 127.0.0.1/32 cert\n{rules.read_text()}")
        server.start()
        app = App(server.url.set(host="127.0.0.1", port=server.port, query={}))
        Base.metadata.create_all(app.engine)
        yield app, certificate
        app.engine.dispose()


def over_tls(app, setting):
    url = app.url.set(drivername="postgresql+asyncpg")
    return JobQueue(Job, create_async_engine(url, connect_args={"ssl": setting}))


@pytest.fixture
def trust(monkeypatch, tmp_path):
    """Have Python's OpenSSL trust one certificate, in a way that libpq's does not hear of."""

    def trust(certificate, *, in_folder=False):
        shutil.copy(certificate, tmp_path / "0123abcd.0")
        found = (None, str(tmp_path)) if in_folder else (str(certificate), None)
        paths = ssl.DefaultVerifyPaths(*found, *[None] * 4)
        monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: paths)

        def load(context, _):
            context.load_verify_locations(certificate)

        monkeypatch.setattr(ssl.SSLContext, "load_default_certs", load)

    return trust


@pytest.mark.parametrize("roots", ["file", "folder", "context"])
def test_a_def_handler_trusts_what_asyncpg_trusts(tls, trust, roots):
    app, certificate = tls
    trust(certificate, in_folder=roots == "folder")
    jobs = over_tls(app, ssl.create_default_context() if roots == "context" else True)

    @jobs.task(max_attempts=1)
    def is_encrypted(ctx: Context):
        return ctx.session.scalar(text("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"))

    job = app.enqueue(is_encrypted)
    jobs.worker(burst=True).run()
    assert app.get(job).result is True


@pytest.mark.parametrize("roots", ["file", "context"])
def test_no_more_is_trusted_than_asyncpg_trusts(tls, trust, tmp_path, roots):
    trust(certify(tmp_path, "stranger"))
    jobs = over_tls(tls[0], ssl.create_default_context() if roots == "context" else True)
    with open_session(jobs) as session, pytest.raises(OperationalError, match="verify failed"):
        session.connection()


def test_handlers_that_connect_at_once_all_find_their_root_certificates(tmp_path, monkeypatch):
    context = ssl.create_default_context(cafile=certify(tmp_path, "authority"))
    make_folder, both = tempfile.mkdtemp, threading.Barrier(2, timeout=PATIENCE)
    monkeypatch.setattr(tempfile, "mkdtemp", lambda *given: (both.wait(), make_folder(*given))[1])

    with ThreadPoolExecutor(2) as threads:
        files = list(threads.map(roots_of, [context, context]))

    assert all(Path(file).exists() for file in files)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_password_that_has_to_be_awaited_is_named(app, is_wrapped):
    async def fetch():
        return app.url.password

    url = app.url.set(drivername="postgresql+asyncpg")
    password = (lambda: fetch()) if is_wrapped else fetch
    jobs = JobQueue(Job, create_async_engine(url, connect_args={"password": password}))

    with open_session(jobs) as session, pytest.raises(DefinitionError, match="has to be awaited"):
        session.connection()


def test_a_client_certificate_that_cannot_be_carried_over_is_named(tls):
    app, certificate = tls
    context = ssl.create_default_context(cafile=certificate)
    context.load_cert_chain(certificate, certificate.with_suffix(".key"))
    jobs = over_tls(App(app.url.set(username="certified")), context)
    with open_session(jobs) as session, pytest.raises(DefinitionError, match="client certificate"):
        session.connection()
