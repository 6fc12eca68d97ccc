"""The programs in each release's manual run on today's code."""

import pytest

from tests.release.releases import FORMATS, manual_of
from tests.support.manual import BLOCK, assert_page_runs

MANUALS = {version: manual_of(commit) for version, commit in FORMATS.items()}
PAGES = [
    (version, path)
    for version, manual in MANUALS.items()
    for path, text in manual.items()
    if BLOCK.search(text)
]


@pytest.mark.parametrize(("version", "path"), PAGES)
def test_code_runs(version, path, url, tmp_path):
    assert_page_runs(MANUALS[version], path, url, tmp_path)


@pytest.mark.parametrize("version", FORMATS)
def test_pages_are_found(version):
    assert {(version, "README.md"), (version, "docs/tasks.md")} <= set(PAGES)


def test_program_that_needs_a_missing_name_fails(url, tmp_path):
    text = MANUALS[1]["README.md"].replace(".enqueue(", ".gone(")
    with pytest.raises(AssertionError, match="no attribute 'gone'"):
        assert_page_runs({"README.md": text}, "README.md", url, tmp_path)
