"""Finding, downloading and caching the server's programs."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from sqla_queue.testing.postgres import PostgresUnavailable, binaries, conda
from sqla_queue.testing.postgres.account import Account

ourselves = Account(os.geteuid(), os.getegid())
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


@pytest.fixture
def readable_folder():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@pytest.fixture
def shared_cache(readable_folder, monkeypatch):
    """Where the cache goes when the usual place is unusable."""
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    monkeypatch.setattr(conda, "SHARED_FOLDERS", [readable_folder])
    return readable_folder / f"sqla-queue-cache-{os.geteuid()}"


def installation(parent, version):
    folder = parent / version
    folder.mkdir()
    (folder / "initdb").touch()
    (folder / "postgres").write_text(f"#!/bin/sh\necho 'postgres (PostgreSQL) {version}'")
    (folder / "postgres").chmod(0o755)
    return folder.resolve()


def test_first_supported_installation_wins_unless_a_version_is_asked(tmp_path, monkeypatch):
    old, first, second = (installation(tmp_path, v) for v in ("13.9", "15.2", "18beta1"))
    monkeypatch.setenv("PATH", f"{old}:{first}:{second}")
    assert binaries.find_binaries(None, ourselves) == (first, 15)
    assert binaries.find_binaries(18, ourselves) == (second, 18)


def test_missing_downloader_is_explained(shared_cache, monkeypatch):
    monkeypatch.setitem(sys.modules, "rattler", None)
    with pytest.raises(PostgresUnavailable, match=r"sqla-queue\[testing\]"):
        conda.conda_binaries(18, ourselves)


def test_cache_falls_back_to_a_shared_folder(shared_cache):
    assert conda.cache_folder(Account.for_server()) == shared_cache


@pytest.mark.parametrize("flaw", ["link", "writable", pytest.param("foreign", marks=as_root)])
def test_cache_that_another_user_could_have_filled_is_refused(shared_cache, tmp_path, flaw):
    if flaw == "link":
        shared_cache.symlink_to(tmp_path)
    else:
        shared_cache.mkdir()
    if flaw == "writable":
        shared_cache.chmod(0o777)
    if flaw == "foreign":
        Account.for_server().take(shared_cache)
    with pytest.raises(PostgresUnavailable, match="XDG_CACHE_HOME"):
        conda.cache_folder(ourselves)


@as_root
def test_cache_that_the_server_user_cannot_reach_is_passed_over(
    shared_cache, tmp_path, monkeypatch
):
    tmp_path.chmod(0o700)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert conda.cache_folder(Account.for_server()) == shared_cache
    assert not list(tmp_path.iterdir())


DOWNLOADING_USER = """
from sqlalchemy import create_engine, text
from sqla_queue.testing.postgres import binaries, temporary_postgres

binaries._installed = list  # as on a machine without PostgreSQL
with temporary_postgres() as url, create_engine(url).connect() as connection:
    connection.execute(text("SET timezone = 'Europe/Berlin'"))
    print(connection.scalar(text("SHOW server_version")))
"""


@pytest.mark.slow
@pytest.mark.parametrize("version", [14, 18])
def test_concurrent_first_uses_share_one_download(readable_folder, monkeypatch, version):
    monkeypatch.delenv("SQLA_QUEUE_DATABASE_URL", raising=False)
    monkeypatch.setenv("SQLA_QUEUE_POSTGRES_VERSION", str(version))
    monkeypatch.setenv("XDG_CACHE_HOME", str(readable_folder))
    command = [sys.executable, "-c", DOWNLOADING_USER]
    users = [subprocess.Popen(command, stdout=subprocess.PIPE, umask=0o077) for _ in range(3)]
    answers = [user.communicate()[0].decode() for user in users]
    assert [answer.partition(".")[0] for answer in answers] == [str(version)] * 3
    cached = {path.name for path in (readable_folder / "sqla-queue").iterdir()}
    assert cached == {f"postgresql-{version}", f"postgresql-{version}.lock"}
