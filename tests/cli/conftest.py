import json
import sys
from types import ModuleType

import pytest
from click.testing import CliRunner

from sqla_queue.cli import main
from sqla_queue.monitoring.sessions import monitoring_engine


class Cli:
    def __call__(self, *words, code=0, **options):
        result = CliRunner().invoke(main, [str(word) for word in words], **options)
        assert result.exit_code == code, result.output
        return result

    def json(self, *words, **options):
        return json.loads(self(*words, "--json", **options).stdout)

    def error(self, *words, code=2, **options):
        """The one line that a failing command prints."""
        [line] = self(*words, code=code, **options).stderr.splitlines()
        return line


@pytest.fixture
def cli(monkeypatch, tmp_path):
    """Runs commands in this process, from an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delenv("SQLA_QUEUE_APP", raising=False)
    return Cli()


@pytest.fixture
def shop(app, monkeypatch):
    """The `app` fixture, which commands find as shop:jobs and shop:emails."""
    module = ModuleType("shop")
    module.jobs, module.emails = app.jobs, app.emails
    monkeypatch.setitem(sys.modules, "shop", module)
    yield app
    for queue in (app.jobs, app.emails):
        monitoring_engine(queue).dispose()
