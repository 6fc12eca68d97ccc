import pytest

from tests.support.claiming import Jobs, Rows


@pytest.fixture(params=[Jobs, Rows], ids=["jobs", "rows"])
def kind(request, app):
    return request.param(app)


@pytest.fixture
def rows(app):
    return Rows(app)


@pytest.fixture
def jobs(app):
    return Jobs(app)


@pytest.fixture
def session(app):
    with app.Session() as session:
        yield session
