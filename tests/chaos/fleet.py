"""The producer and worker processes of a run."""

import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil

_PROJECT = Path(__file__).parents[2]


class Member:
    """A process that is started again whenever it dies, as an orchestrator would do."""

    def __init__(self, name, arguments, route, ledger, without):
        self.name = name
        self.route = route
        self.in_use = threading.Lock()
        """Held by the fault that is aimed at it."""
        self._command = [*getattr(route, "prefix", ()), sys.executable, "-m", *map(str, arguments)]
        self._ledger = ledger
        self._bereaved = []
        self._environment = os.environ | {
            "CHAOS_NAME": name,
            "CHAOS_URL": route.url.render_as_string(hide_password=False),
            "CHAOS_LEDGER": str(ledger.folder),
            "CHAOS_WITHOUT": without or "",
        }

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        for orphan in self.orphans():
            with suppress(psutil.NoSuchProcess):
                orphan.kill()

    def start(self):
        with (self._ledger.folder / f"{self.name}.log").open("ab") as log:
            self.process = subprocess.Popen(
                self._command,
                cwd=_PROJECT,
                env=self._environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def children(self):
        with suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                return psutil.Process(self.process.pid).children(recursive=True)
        return []

    def signal_all(self, number):
        """Its children too, as one of them would go on renewing the leases of a frozen worker."""
        self.process.send_signal(number)
        for child in self.children():
            with suppress(psutil.NoSuchProcess):
                child.send_signal(number)

    def orphans(self):
        return list(filter(_is_alive, self._bereaved))

    def kill(self):
        """Kill it alone. Its children have to notice by themselves."""
        self._bereaved += self.children()
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()

    @property
    def has_finished(self):
        return self.process.poll() == 0

    def revive(self):
        if self.in_use.acquire(blocking=False):
            if code := self.process.poll():
                self._ledger.note("exits", name=self.name, code=code)
                self.kill()
                self.start()
            self.in_use.release()


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
