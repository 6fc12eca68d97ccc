"""DBOS: workflows of steps, called directly from threads, which is faster than its queues."""

from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from typing import Any

from dbos import DBOS, SQLAlchemyDatasource
from sqlalchemy import URL, create_engine

from perf.receipts import INSERT, Base
from perf.systems import dbos, forever
from perf.workload import Handler, Workload


class Adapter(dbos.Adapter):
    def __init__(self, url: URL, load: Workload, callers: int, transactional: bool = False) -> None:
        super().__init__(url, load)
        self.callers = callers
        self.transactional = transactional

    def install(self) -> None:
        Base.metadata.create_all(self.engine)
        self._launch()
        DBOS.destroy()

    def enqueue(self, numbers: range) -> None:
        """There is no queue: the worker's threads start the workflows."""

    def work(self, handler: Handler) -> None:
        step = self._transaction(handler) if self.transactional else self._step(handler)

        def run(job: int, text: str) -> None:
            for n in self.load.calls_of(job):
                step(n, text)

        workflow = DBOS.workflow(name="workflow")(run)
        self._launch()
        with ThreadPoolExecutor(self.callers) as pool:
            list(pool.map(workflow, range(self.load.jobs), repeat(self.load.text)))
        self.wait(forever())

    def _step(self, handler: Handler) -> Any:
        """Its row commits by itself, before the step is recorded."""
        engine = create_engine(self.url, isolation_level="AUTOCOMMIT", pool_size=self.callers)

        def run(n: int, text: str) -> None:
            handler.run(n, text)
            if self.load.writes_row:
                with engine.connect() as connection:
                    connection.exec_driver_sql(INSERT, (n, text))

        return DBOS.step()(run)

    def _transaction(self, handler: Handler) -> Any:
        source = SQLAlchemyDatasource.create(self.url.render_as_string(hide_password=False))

        def run(n: int, text: str) -> None:
            handler.run(n, text)
            source.sql_session().connection().exec_driver_sql(INSERT, (n, text))

        return source.transaction(run, isolation_level="READ COMMITTED")
