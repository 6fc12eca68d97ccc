"""The FastAPI, Flask and existing-table examples."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def database_url(url, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", url.render_as_string(hide_password=False))


def load(name, **options):
    return runpy.run_path(str(ROOT / "examples" / name), **options)


def test_fastapi_works_jobs_in_its_lifespan():
    with TestClient(load("fastapi_app.py")["app"]) as client:
        job = client.post("/documents", params={"text": "one two three"}).json()["job"]
        wait_until(lambda: client.get(f"/jobs/{job}").json() == {"status": "done", "result": 3})
        assert client.get(f"/jobs/{job + 1}").status_code == 404


def test_flask_enqueues_for_a_worker_process():
    example = load("flask_app.py")
    app, db = example["app"], example["db"]
    user = app.test_client().post("/users", data={"name": "Ada"}).json["id"]
    command = ["-m", "sqla_queue", "worker", "examples.flask_app:jobs", "--burst"]
    subprocess.run([sys.executable, *command], cwd=ROOT, check=True)
    with app.app_context():
        assert db.session.get(example["User"], user).greeting == "Welcome, Ada"
        db.session.close()
        db.engine.dispose()


def test_existing_table_works_only_the_enqueued_row(capsys):
    load("existing_table.py", run_name="__main__")["engine"].dispose()
    assert capsys.readouterr().out == "A-1 draft None\nA-2 sent done\nA-3 draft None\n"
