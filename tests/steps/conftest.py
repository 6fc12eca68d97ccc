import pytest

from sqla_queue.testing import drain


@pytest.fixture(params=["worker", "drain"])
def work(request, app):
    """Runs all the jobs that are due, in each of the two ways."""

    def with_drain():
        with app.Session.begin() as session:
            drain(session, app.jobs, raise_errors=False)

    return app.work if request.param == "worker" else with_drain
