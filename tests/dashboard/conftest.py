from contextlib import ExitStack

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from sqla_queue.dashboard import Dashboard
from sqla_queue.monitoring.sessions import monitoring_engine
from tests.dashboard.support import Client, served


@pytest.fixture
def mount(app):
    """Mount a dashboard in an application, serve that, and return a client for the dashboard."""
    with ExitStack() as stack:

        def mount(queues=(app.jobs, app.emails), prefix="/admin/queue", **options):
            dashboard = Dashboard(queues, **{"authorize": lambda request: True, **options})
            stack.callback(lambda: monitoring_engine(app.jobs).dispose())
            origin = stack.enter_context(served(Starlette(routes=[Mount(prefix, dashboard)])))
            return stack.enter_context(Client(f"{origin}{prefix}/"))

        yield mount


@pytest.fixture
def client(mount):
    return mount()
