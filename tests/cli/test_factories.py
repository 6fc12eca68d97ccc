"""APP as a factory, such as shop:create_jobs()."""

import sys

import pytest

from sqla_queue import JobQueue
from tests.support.app import Job


@pytest.fixture
def calls(shop):
    module, calls = sys.modules["shop"], []
    module.late = JobQueue(Job)
    module.late.task(name="ping")(lambda: None)

    def create_jobs():
        calls.append(None)
        module.late.bind(shop.engine)
        return module.late

    async def create_async(): ...

    module.create_jobs, module.create_async = create_jobs, create_async
    module.create_all = lambda: (create_jobs(), shop.emails)
    module.create_app = lambda: object()
    module.broken = lambda: {}["DATABASE_URL"]
    return calls


def test_a_command_calls_its_factory_once(cli, shop, calls):
    cli("enqueue", "shop:create_jobs()", "ping", env={"SQLA_QUEUE_APP": "shop:emails"})
    assert (len(calls), shop.counts()) == (1, {"pending": 1})
    shown = cli("status", env={"SQLA_QUEUE_APP": "shop.create_all()"}).stdout
    assert "jobs" in shown
    assert "emails" in shown


def test_what_is_no_factory_is_refused_with_the_fix(cli, calls):
    for name, words in {
        "shop:late": "no database yet. Call its bind()",
        "shop:create_jobs": "write 'shop:create_jobs()'",
        "shop:create_jobs('production')": "with no arguments",
        "shop:create_app()": "returned object. Name a function that returns the JobQueue",
        "shop:create_async()": "Make it a plain `def`",
        "shop:missing()": "nothing called 'missing'",
    }.items():
        assert words in cli.error("worker", name, "--burst")
    assert f"failed at {__file__}:" in cli.error("status", "shop:broken()", code=1)
    assert not calls
