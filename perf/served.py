"""The application that a trial hands to the `sqla-queue worker` command."""

import os
import pickle
from pathlib import Path

from perf.systems.sqla_queue import Adapter
from perf.workload import Handler

url, load, times = pickle.loads(Path(os.environ["PERF_TRIAL"]).read_bytes())
adapter = Adapter(url, load)
adapter.handler = Handler(load, times)
jobs = adapter.jobs
