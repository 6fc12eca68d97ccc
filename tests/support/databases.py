"""Where the tests' databases come from: a plain server, or Citus in one of its layouts."""

import os

from sqla_queue.testing import postgres

CITUS_LAYOUT = os.environ.get("SQLA_QUEUE_TEST_CITUS_LAYOUT")

if CITUS_LAYOUT:
    from tests.citus.layouts import scratch_database, temporary_postgres
else:
    scratch_database, temporary_postgres = postgres.scratch_database, postgres.temporary_postgres
