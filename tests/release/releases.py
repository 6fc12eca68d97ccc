"""The releases that today's code answers to, read from the git history."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]

# Each version of the stored format, and the commit that released it. Only ever add a line.
FORMATS = {
    1: "c6f297efb85e8755ab3eab72bd159f23f136dc26",
}


def git(*arguments):
    run = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True)
    assert run.returncode == 0, f"These tests need a clone with its history: {run.stderr.decode()}"
    return run.stdout


def manual_of(commit):
    """The text of each page, by its path."""
    paths = git("ls-tree", "--name-only", commit, "README.md", "docs/").decode().splitlines()
    return {path: git("show", f"{commit}:{path}").decode() for path in paths if path[-3:] == ".md"}


def extract_library(commit, folder):
    archive = git("archive", commit, "sqla_queue")
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
