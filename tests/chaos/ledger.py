"""What producers and handlers did, in append-only files that the library knows nothing of.

Each entry is one `write()`, so it survives SIGKILL and needs no database.
"""

import json
import os
import struct
import time
from functools import cache
from pathlib import Path

_START = struct.Struct("qd")


class Ledger:
    def __init__(self, folder):
        self.folder = Path(folder)

    def started(self, number):
        """Note that a handler began the job with this number, and return when."""
        now = time.time()
        os.write(_appending(self.folder, "starts"), _START.pack(number, now))
        return now

    def starts(self):
        return _START.iter_unpack(self._read("starts"))

    def count_starts(self):
        return os.fstat(_appending(self.folder, "starts")).st_size // _START.size

    def note(self, book, **entry):
        line = json.dumps({"at": time.time(), **entry}) + "\n"
        os.write(_appending(self.folder, book), line.encode())

    def entries(self, book):
        return [json.loads(line) for line in self._read(book).split(b"\n")[:-1]]

    def _read(self, book):
        _appending(self.folder, book)
        return (self.folder / book).read_bytes()


@cache
def _appending(folder, book):
    return os.open(folder / book, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
