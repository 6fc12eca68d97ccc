"""`sqla-queue demo`, from the checkout and installed elsewhere."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

from sqla_queue.demo.shop import PROJECT
from tests.support.waiting import wait_until

SCRIPTS = Path(sys.executable).parent


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def assert_tour(scripts, folder):
    folder.mkdir()
    # The user's own database must stay out of it.
    environment = os.environ | {"DATABASE_URL": "postgresql:///?host=/no/such/socket"}
    demo = run(scripts / "sqla-queue", "demo", cwd=folder, env=environment)
    shown = re.sub(" +", " ", demo.stdout)
    for line in [
        "committed: 150 orders, 450 jobs",
        "inside the transaction: 151 orders, 453 jobs",
        "after the rollback: 150 orders, 450 jobs",
        "attempt 1 TimeoutError: the bank did not answer\n attempt 2 done",
        "attempt 3 ConnectionError: no mail server for customer12@example.invalid\n dead",
        "take_back, for an order of 6800 cents\n step book pickup parcel-return-1\n it waits",
        "step refund 6300\n SIGKILL",
        "in the middle of the job\n step tell customer done\n done on attempt 2",
        "which leaves 500 cents",
        "charge_card payments 150 0 151",
        "send_receipt mail 149 1 152",
        "150 orders: 150 paid, 150 shipped, 149 receipts sent",
    ]:
        assert line in shown
    assert re.search(r"payments \S+ 150/150", shown)
    assert "Traceback" not in demo.stderr
    assert list(folder.iterdir()) == []


def test_the_tour(tmp_path):
    assert_tour(SCRIPTS, tmp_path / "elsewhere")


def test_the_dashboard_shows_live_traffic_until_ctrl_c():
    command = [SCRIPTS / "sqla-queue", "demo", "--dashboard"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        try:
            url = next(found[0] for line in demo.stdout if (found := re.search(r"http\S+", line)))
            with httpx2.Client(follow_redirects=True, trust_env=False, timeout=60) as browser:
                queues = ("payments", "mail", "warehouse")
                wait_until(lambda: all(map(browser.get(url).text.__contains__, queues)))
        finally:
            demo.send_signal(signal.SIGINT)
    assert demo.returncode == 0


@pytest.fixture
def repository(tmp_path):
    """The working tree, committed to a repository of its own."""
    copy = tmp_path / "repository"
    shutil.copytree(PROJECT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Copy"]):
        run("git", *command, cwd=copy)
    return copy


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_tour_when_installed_outside_the_checkout(source, repository, tmp_path):
    uv, venv = SCRIPTS / "uv", tmp_path / "venv"
    if source == "wheel":
        run(uv, "build", "--out-dir", tmp_path / "dist", repository)  # by way of the sdist
        location = next(tmp_path.glob("dist/*.whl")).as_uri()
    else:
        location = f"git+{repository.as_uri()}"
    run(uv, "venv", "--python", sys.executable, venv)
    run(uv, "pip", "install", "--python", venv, f"sqla-queue[demo] @ {location}")
    shutil.rmtree(repository)
    assert_tour(venv / "bin", tmp_path / "elsewhere")
