"""`sqla-queue` in processes of its own, on the tasks of workload.py."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.waiting import PATIENCE, wait_until

APP = "tests.faults.workload:jobs"
_ROOT = Path(__file__).parents[2]


class Command:
    def __init__(self, arguments, url, folder, log, environment):
        environment = {
            **os.environ,
            "PYTHONPATH": str(_ROOT),
            "WORKLOAD_URL": url.render_as_string(hide_password=False),
            **environment,
        }
        self._log = log
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [Path(sys.executable).with_name("sqla-queue"), *map(str, arguments)],
                cwd=folder,
                env=environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.pid = self._process.pid
        self.signal = self._process.send_signal

    @property
    def output(self):
        return self._log.read_text()

    def said(self, words, times=1):
        wait_until(lambda: self.output.count(words) >= times or self._process.poll() is not None)
        assert self.output.count(words) >= times, self.output

    def started(self, times=1):
        self.said(" started with ", times)
        return self

    def children(self):
        return psutil.Process(self.pid).children()

    def exit_code(self, timeout=PATIENCE):
        return self._process.wait(timeout)

    def close(self):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, 9)
        self._process.wait()
        print(self.output)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
