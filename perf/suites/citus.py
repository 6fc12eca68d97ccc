"""The CPU that a job costs on Citus's coordinator and nodes. Needs CITUS, as `make test-citus`."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import click
import psutil
from sqlalchemy import URL, BigInteger, Engine, create_engine, func, select
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from perf.bench import Bench
from perf.stats import Metrics, check_count
from sqla_queue import JobMixin, JobQueue, QueueSession
from sqla_queue.testing.postgres import PostgresServer
from sqla_queue.testing.postgres.citus import PROGRAMS_VARIABLE, citus_cluster, programs_on_path

PLAIN, ON_COORDINATOR, IN_SCHEMAS = "plain PostgreSQL", "queue on coordinator", "tenant schemas"
TENANTS = ["acme", "globex"]
SLOTS = 100
SINGLE_ENQUEUES = 200


class Base(DeclarativeBase):
    pass


class Job(JobMixin, Base):
    __tablename__ = "jobs"


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(BigInteger, primary_key=True, autoincrement=False)
    receipts: Mapped[int] = mapped_column(default=0)


def noop(order: int) -> None:
    pass


def write(order: Order) -> None:
    order.receipts += 1


@contextmanager
def servers_for(layout: str) -> Iterator[list[PostgresServer]]:
    """The server that the application connects to, and then the nodes."""
    if layout == PLAIN:
        with programs_on_path(), PostgresServer() as server:
            yield [server]
    else:
        with citus_cluster() as cluster:
            yield cluster.servers


def create(engine: Engine, schema: str, layout: str) -> None:
    with engine.begin() as connection:
        connection.exec_driver_sql(f"CREATE SCHEMA {schema}")
        Base.metadata.create_all(connection)
        if layout == IN_SCHEMAS:
            connection.exec_driver_sql(f"SELECT citus_schema_distribute('{schema}')")
        elif layout == ON_COORDINATOR:
            connection.exec_driver_sql(f"SELECT create_distributed_table('{schema}.orders', 'id')")


def cpu_seconds(server: PostgresServer) -> float:
    """Of all the server's processes, including those that have ended."""
    pid = (server.data_directory / "postmaster.pid").read_text().split()[0]
    postmaster = psutil.Process(int(pid))
    while True:
        try:
            return sum(sum(each.cpu_times()[:4]) for each in [postmaster, *postmaster.children()])
        except psutil.NoSuchProcess:
            continue


def trial(_: URL, layout: str, count: int) -> Metrics:
    with servers_for(layout) as servers:
        engine = create_engine(servers[0].url)
        jobs = JobQueue(Job, engine, schemas=TENANTS)
        idle, writing = jobs.task(noop), jobs.task(write)
        engines = {
            schema: engine.execution_options(schema_translate_map={None: schema})
            for schema in TENANTS
        }
        for schema, its_engine in engines.items():
            create(its_engine, schema, layout)
        sessions = [QueueSession(each) for each in engines.values()]
        drain = partial(jobs.worker, concurrency=SLOTS, burst=True)
        metrics: Metrics = {}

        def measure(name: str, action: Callable[[], None], jobs: int) -> None:
            before = list(map(cpu_seconds, servers))
            action()
            first, *nodes = (cpu_seconds(s) - b for s, b in zip(servers, before, strict=True))
            metrics[f"{name}: coordinator µs"] = 1e6 * first / jobs
            metrics[f"{name}: node µs"] = 1e6 * sum(nodes) / jobs

        def enqueue_singly() -> None:
            for number in range(SINGLE_ENQUEUES):
                with (session := sessions[number % len(sessions)]).begin():
                    session.add(Order(id=-1 - number))
                    session.enqueue(idle, number)

        measure("order and enqueue", enqueue_singly, SINGLE_ENQUEUES)
        drain().run()  # which also makes history's partitions

        # A job that has a transaction to itself takes far longer.
        writes = count // (20 if layout == ON_COORDINATOR else 2) // len(sessions)
        for session in sessions:
            with session.begin():
                session.add_all(orders := [Order(id=number) for number in range(writes)])
                session.enqueue_many(writing, [{"order": order} for order in orders])
        measure("write a row", drain().run, writes * len(sessions))

        for session in sessions:
            with session.begin():
                check_count(
                    "writes", session.scalar(func.sum(Order.receipts).select()) or 0, writes
                )
                session.enqueue_many(idle, [{"order": 0}] * (count // len(sessions)))
        measure("no-op", drain().run, count)
        for session in sessions:
            check_count("jobs left", session.scalar(select(func.count(Job.id))) or 0, 0)
        return metrics


def run(bench: Bench) -> None:
    if not os.environ.get(PROGRAMS_VARIABLE):
        click.echo(f"Left out the suite citus, as {PROGRAMS_VARIABLE} is not set.")
        return
    layouts, count = (PLAIN, ON_COORDINATOR, IN_SCHEMAS), bench.jobs(20_000)
    bench.compare(
        "Server CPU for one job",
        {each: partial(trial, layout=each, count=count) for each in layouts},
    )
