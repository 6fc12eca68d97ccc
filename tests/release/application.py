"""An application that lives through an upgrade. It may use only what every release has."""

import enum
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

import msgspec
import pydantic
from sqlalchemy import create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker

from sqla_queue import (
    Context,
    JobMixin,
    JobQueue,
    Limit,
    QueueMixin,
    QueueSession,
    RowQueue,
    Worker,
)


class Base(DeclarativeBase):
    pass


class Job(JobMixin, Base):
    __tablename__ = "jobs"
    tenant_id: Mapped[int | None]


class Email(QueueMixin, Base):
    __tablename__ = "emails"
    address: Mapped[str] = mapped_column(primary_key=True)


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)


class Seat(Base):
    __tablename__ = "seats"
    show: Mapped[UUID] = mapped_column(primary_key=True)
    day: Mapped[date] = mapped_column(primary_key=True)


class Size(enum.Enum):
    LARGE = "l"


@dataclass
class Parcel:
    size: Size
    label: bytes
    price: Decimal = Decimal(0)


class Route(msgspec.Struct):
    stops: list[datetime]


class Buyer(pydantic.BaseModel):
    id: UUID
    full_name: str = pydantic.Field(alias="fullName")


HOUR = timedelta(hours=1)
ID = UUID("0190a6f2-5c3e-7b1d-9f40-2a6c8e1b7d35")
DAY = date(2024, 2, 29)
MOMENT = datetime(2024, 2, 29, 23, 59, 58, 123456, UTC)

# A task's name, its parameter's annotation, and the argument.
ARGUMENTS = {
    "str": (str, 'a "quote", a \\ and ☃'),
    "large": (str, "enough to be compressed " * 10_000),
    "int": (int, -(2**70)),
    "float": (list[float], [0.1, 2.0, 1e300]),
    "bool": (bool, True),
    "none": (int | None, None),
    "bytes": (bytes, bytes(range(256))),
    "uuid": (UUID, ID),
    "decimal": (Decimal, Decimal("19.90")),
    "datetime": (datetime, MOMENT.astimezone(timezone(timedelta(hours=5, minutes=30)))),
    "naive": (datetime, MOMENT.replace(tzinfo=None)),
    "date": (date, DAY),
    "timedelta": (timedelta, timedelta(days=-3, microseconds=7)),
    "enum": (Size, Size.LARGE),
    "path": (Path, Path("invoices/2024.pdf")),
    "tuple": (tuple[int, UUID], (1, ID)),
    "set": (set[str], {"a", "b", "c"}),
    "dict": (dict[str, list[date]], {"zz": [DAY], "aaa": []}),
    "dataclass": (Parcel, Parcel(Size.LARGE, b"\x00\xfe", Decimal("4.50"))),
    "msgspec": (Route, Route([MOMENT])),
    "pydantic": (Buyer, Buyer(id=ID, fullName="Ada Lovelace")),
    "any": (Any, {"a": [1.5, None]}),
    "unannotated": (None, {"b": [True, "c"]}),
}
# The first release cannot make a unique key of these.
KEYLESS_ARGUMENTS = {"int keys": (dict[int, bytes], {10: b"\xff", 2: b""})}
# Each kind of key that `unique=` and `serial=` take. A long one is stored as a hash.
KEYS = ["account-1", 42, ID, ("account", 1, ID), "long" * 100]


class Application:
    def __init__(self, url, *, groups=("mail", "search")):
        self.engine = create_engine(url)
        self.Session = sessionmaker(self.engine, class_=QueueSession, expire_on_commit=False)
        self.jobs = JobQueue(Job, self.engine, fair_by=Job.tenant_id)
        self.emails = RowQueue(Email, self.engine)
        self.parcels = self.jobs.topic("parcels", Parcel)
        self.received = defaultdict(list)
        self.is_down = False
        """While set, `call`, the mail group and emails fail, and go into a long backoff."""
        self._define_tasks()
        for name, (annotation, _) in (ARGUMENTS | KEYLESS_ARGUMENTS).items():
            self.jobs.task(name=name)(self._receiver(name, annotation))
        for group in groups:
            receive = self._receiver(group, Parcel, can_fail=group == "mail")
            self.parcels.subscriber(group=group, backoff=HOUR)(receive)

    def _receiver(self, name, annotation, *, can_fail=False):
        def receive(value):
            if can_fail and self.is_down:
                raise ConnectionError("down")
            self.received[name].append(value)
            return value

        receive.__annotations__ = {"value": annotation} if annotation else {}
        return receive

    def _define_tasks(self):
        jobs = self.jobs
        self.echo = jobs.task(name="echo", backoff=0.01)(self._receiver("echo", Any))
        self.call = jobs.task(name="call", backoff=HOUR)(self._receiver("call", int, can_fail=True))
        limit = Limit(rate=1, per=HOUR, by=Job.tenant_id)
        self.hourly = jobs.task(name="hourly", limit=limit)(self._receiver("hourly", int))
        deliver = self._receiver("emails", str, can_fail=True)

        @self.emails.handler(backoff=HOUR)
        def send(email: Email):
            return deliver(email.address)

        @jobs.task
        def book(order: Order, seats: list[Seat], previous: Order | None, note: str = ""):
            return [order.id, [(seat.show, seat.day) for seat in seats], previous]

        @jobs.task
        def gather(ctx: Context):
            return sorted(ctx.parent_results().items())

        @jobs.batch_task(size=10)
        def store(days: list[date]):
            self.received["store"] += days

        @jobs.task(cron="* * * * * *", timezone="Europe/Berlin")
        def tick(ctx: Context):
            return ctx.tick

        self.book, self.gather, self.store = book, gather, store

    def enqueue(self, task, *args):
        with self.Session.begin() as session:
            return session.enqueue(task, *args)

    def publish(self, label):
        with self.Session.begin() as session:
            session.publish(self.parcels, Parcel(Size.LARGE, label), key=("route", 1))

    def enqueue_unique(self, parents):
        """One job for each way to make a key. The second time, all are duplicates."""
        with self.Session.begin() as session:
            handles = {
                name: session.enqueue(self.jobs.tasks[name].using(unique=True), value)
                for name, (_, value) in ARGUMENTS.items()
            }
            for number, key in enumerate(KEYS):
                handles[f"unique {number}"] = session.enqueue(self.echo.using(unique=key), "unique")
            rows = session.get_one(Order, 7), [session.get_one(Seat, (ID, DAY))], None
            handles["rows"] = session.enqueue(self.book.using(unique=True), *rows)
            handles["unique child"] = session.enqueue(self.gather.using(unique=1, after=parents))
            handles["started"] = session.enqueue(
                self.call.using(unique="started", unique_until="finished"), 2
            )
        return handles

    def worker(self, **options):
        return Worker(self.jobs, self.emails, **options)

    def work(self):
        self.worker(burst=True).run()

    def ask(self, method, *args, **kwargs):
        """Call a method of a queue in a transaction of its own."""
        with self.Session.begin() as session:
            return method(session, *args, **kwargs)

    def ticks(self):
        done = self.ask(self.jobs.find, task="tick", status="done", limit=200)
        return sorted(datetime.fromisoformat(job.result) for job in done)

    def report(self, ids):
        """What the public API says of the database, as plain values."""
        fields = ["task", "queue", "status", "priority", "attempts", "max_attempts", "result"]
        fields += ["enqueued_at", "run_at", "started_at", "finished_at", "last_error"]
        records = {name: self.ask(self.jobs.get, job) for name, job in ids.items()}
        records |= {f"email {row.id}": row for row in self.ask(self.emails.find)}
        report = {
            "jobs": {
                name: {field: getattr(record, field) for field in fields}
                | {"errors": [(e.attempt, e.at, e.error, e.traceback) for e in record.errors]}
                for name, record in records.items()
            },
            "counts": [dict(self.ask(queue.counts)) for queue in (self.jobs, self.emails)],
            "paused": [sorted(self.ask(queue.paused)) for queue in (self.jobs, self.emails)],
            "schedules": {each.task: each.checked_at for each in self.ask(self.jobs.schedules)},
            "groups": {g.group: (g.is_registered, g.backlog) for g in self.ask(self.jobs.groups)},
        }
        return msgspec.json.decode(msgspec.json.encode(report))
