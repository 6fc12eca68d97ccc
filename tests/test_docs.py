"""The manual's code runs: each page's Python blocks, in order, as one program."""

import inspect
import re
from pathlib import Path

import pytest
from sqlalchemy import make_url

import sqla_queue
from sqla_queue import JobMixin, QueueMixin, Status
from tests.support.app import App
from tests.support.manual import BLOCK, assert_page_runs

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = {page.relative_to(ROOT).as_posix(): page.read_text() for page in PAGES}
READMES = [
    page for top in ("examples", "perf", "tests") for page in (ROOT / top).rglob("README.md")
]
LINKING = [*PAGES, *READMES, ROOT / "CHANGELOG.md"]
LINK = re.compile(r"\]\((?!https?:|#)([^)#]+)")
SECTION_LINK = re.compile(r"\]\((?!https?:)([^)#]*)#([^)]+)")


@pytest.mark.parametrize("path", [path for path, text in MANUAL.items() if BLOCK.search(text)])
def test_code_runs(path, url, tmp_path):
    assert_page_runs(MANUAL, path, url, tmp_path)


def test_links_lead_to_files():
    links = [(page, link) for page in LINKING for link in LINK.findall(page.read_text())]
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_to_sections():
    links = [(page, *link) for page in LINKING for link in SECTION_LINK.findall(page.read_text())]
    assert links
    assert [
        (page.name, file, anchor)
        for page, file, anchor in links
        if anchor not in anchors(page.parent / (file or page.name))
    ] == []


def test_reference_names_everything_public():
    reference = (ROOT / "docs" / "reference.md").read_text()
    assert [name for name in sqla_queue.__all__ if not re.search(rf"`{name}\b", reference)] == []


def test_reference_names_every_public_attribute():
    reference = (ROOT / "docs" / "reference.md").read_text()
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", reference))))
    app = App(make_url("postgresql://"))
    instances = [app.jobs, app.emails, app.jobs.task(name="t")(lambda: None), app.jobs.topic("t")]
    found = {(type(each), name) for each in [*instances, app.jobs.worker()] for name in dir(each)}
    for each in map(vars(sqla_queue).get, sqla_queue.__all__):
        if isinstance(each, type) and each not in (JobMixin, QueueMixin, Status):
            found |= {(each, name) for name in (*vars(each), *inspect.get_annotations(each))}
    unnamed = {(kind, name) for kind, name in found if name[0] != "_" and name not in named}
    assert unnamed == {(sqla_queue.AsyncQueueSession, "sync_session_class")}  # SQLAlchemy's own
