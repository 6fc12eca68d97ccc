import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

SERVICE = """
import os
from sqlalchemy import make_url
from sqla_queue import Kafka, RabbitMQ
from tests.support.app import App

jobs = App(make_url(os.environ["DATABASE_URL"])).jobs
"""


@pytest.fixture
def spawn(url, tmp_path):
    """Start Python in a folder whose service.py defines `jobs`, followed by `definitions`."""
    environment = os.environ | {
        "DATABASE_URL": url.render_as_string(hide_password=False),
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    with ExitStack() as stack:

        def spawn(*arguments, definitions="", **options):
            (tmp_path / "service.py").write_text(SERVICE + definitions)
            command = [sys.executable, *arguments]
            process = subprocess.Popen(command, cwd=tmp_path, env=environment, text=True, **options)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield spawn


@pytest.fixture
def relay_process(spawn):
    """Start a worker that relays the topic "numbers" to the broker that `source` makes."""

    def start(source):
        definitions = f"jobs.topic('numbers', int).relay({source}, group='out', size=20)"
        work = "import service; service.jobs.worker(lease=1).run()"
        return spawn("-c", work, definitions=definitions)

    return start
