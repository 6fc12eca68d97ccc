import pytest

from tests.migration.project import Project


@pytest.fixture
def project(tmp_path, url, server_url, monkeypatch):
    """An application with the stock env.py, whose Alembic commands run in this process."""
    monkeypatch.syspath_prepend(tmp_path)
    with Project(tmp_path, url, server_url) as project:
        yield project
