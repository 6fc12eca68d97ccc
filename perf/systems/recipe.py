"""Queues written by hand on a SQLAlchemy engine, with no leases, retries or fencing."""

import time
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

import msgspec
from sqlalchemy import URL, Connection, create_engine, text

from perf.systems import System
from perf.workload import Handler, Workload

WORKERS = 8
IDLE_SECONDS = 0.05
TABLES = """
CREATE TABLE recipe (id bigint PRIMARY KEY, payload jsonb, status text DEFAULT 'pending');
CREATE TABLE recipe_history (id bigint, payload jsonb)
"""
INDEX = "CREATE INDEX ON recipe (id) WHERE status = 'pending'"
INSERT = """
INSERT INTO recipe (id, payload)
SELECT CAST(payload ->> 'n' AS bigint), payload
FROM jsonb_array_elements(CAST(:payloads AS jsonb)) AS payload
"""
CLAIM = """
UPDATE recipe SET status = 'processing' WHERE id = ANY(ARRAY(
    SELECT id FROM recipe WHERE status = 'pending' ORDER BY id LIMIT {limit} FOR UPDATE {skip}
)) RETURNING id, payload
"""
COMPLETE = "UPDATE recipe SET status = 'done' WHERE id = ANY(CAST(:ids AS bigint[]))"
# Finishes one batch and claims the next, with one round trip, one commit and one row each way.
EXCHANGE = """
WITH finished AS (
    DELETE FROM recipe WHERE id = ANY(CAST(:ids AS bigint[])) RETURNING id, payload
), archived AS (INSERT INTO recipe_history SELECT * FROM finished), claimed AS ({claim})
SELECT CAST(coalesce(json_agg(id), '[]') AS text), CAST(json_agg(payload) AS text) FROM claimed
"""


class Adapter(System):
    count_waiting = "SELECT count(*) FROM recipe WHERE status = 'pending'"
    count_finished = (
        "SELECT (SELECT count(*) FROM recipe WHERE status = 'done') + count(*) FROM recipe_history"
    )

    def __init__(
        self,
        url: URL,
        load: Workload,
        skip_locked: bool = True,
        index: bool = True,
        batch: int = 1,
        one_claimer: bool = False,
        sql_alone: bool = False,
        **engine_options: Any,
    ) -> None:
        super().__init__(url, load)
        self.engine = create_engine(
            url, isolation_level="AUTOCOMMIT", pool_size=WORKERS, **engine_options
        )
        self.index, self.one_claimer, self.sql_alone = index, one_claimer, sql_alone
        self.claim = CLAIM.format(limit=batch, skip="SKIP LOCKED" if skip_locked else "")

    def install(self) -> None:
        with self.engine.connect() as connection:
            connection.execute(text(f"{TABLES}; {INDEX}" if self.index else TABLES))

    def enqueue(self, numbers: range) -> None:
        payloads = msgspec.json.encode(self.load.payloads(numbers)).decode()
        with self.engine.connect() as connection:
            connection.execute(text(INSERT), {"payloads": payloads})

    def work(self, handler: Handler) -> None:
        def run(payloads: list[Any]) -> None:
            for payload in payloads:
                handler.run(**payload)

        def share_out(payloads: list[Any]) -> None:
            list(pool.map(run, [payloads[worker::WORKERS] for worker in range(WORKERS)]))

        pool = ThreadPoolExecutor(WORKERS)
        if self.sql_alone:
            self._exchange(self.engine.connect(), handler)
        elif self.one_claimer:
            self._poll(share_out)
        else:
            pollers = [pool.submit(self._poll, run) for _ in range(WORKERS)]
            wait(pollers, return_when=FIRST_EXCEPTION).done.pop().result()

    def _poll(self, run: Callable[[list[Any]], None]) -> None:
        claim, complete = text(self.claim), text(COMPLETE)
        with self.engine.connect() as connection:
            while True:
                if rows := connection.execute(claim).all():
                    run([row.payload for row in rows])
                    connection.execute(complete, {"ids": [row.id for row in rows]})
                else:
                    time.sleep(IDLE_SECONDS)

    def _exchange(self, connection: Connection, handler: Handler) -> None:
        statement, ids = text(EXCHANGE.format(claim=self.claim)), "[]"
        while True:
            ids, _ = connection.execute(statement, {"ids": f"{{{ids[1:-1]}}}"}).one()
            for n in (numbers := msgspec.json.decode(ids)):
                handler.run(n, "")
            if not numbers:
                time.sleep(IDLE_SECONDS)
