"""An application whose handlers and listeners are drawn at random, and note all that they see."""

import asyncio
import random
import threading
from collections import Counter, defaultdict
from contextlib import ExitStack, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from sqlalchemy import (
    CheckConstraint,
    Computed,
    ForeignKey,
    Text,
    TypeDecorator,
    event,
    func,
    inspect,
    select,
    text,
)
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.ext.asyncio import async_sessionmaker
from sqlalchemy.ext.mutable import MutableDict
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship, sessionmaker

from sqla_queue import (
    Abort,
    AsyncContext,
    AsyncQueueSession,
    Context,
    JobMixin,
    JobQueue,
    QueueSession,
)
from tests.support.waiting import PATIENCE

JOBS = 40
RIVALS = 6
"""Further jobs, which all increment one row. Only these have a reason to run twice."""
COMMON, CONTESTED = 1000, 1001

actor = ContextVar("actor", default=(None, "nobody"))
"""The job's number, and whether its hook or its handler set this last."""


def signature():
    return "{1} of {0}".format(*actor.get())


class Sealed(TypeDecorator):
    """Like a cipher with a key for each tenant: only the job that wrote a value can read it."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value, dialect):
        return value and f"{actor.get()[0]}:" + value

    def process_result_value(self, value, dialect):
        return value and value.removeprefix(f"{actor.get()[0]}:")


class Base(DeclarativeBase):
    pass


class Job(JobMixin, Base):
    __tablename__ = "jobs"


class Signed:
    name: Mapped[str] = mapped_column(unique=True)
    made_by: Mapped[str] = mapped_column(default=signature)
    changed_by: Mapped[str | None] = mapped_column(onupdate=signature)
    revision: Mapped[int] = mapped_column(server_default="0", onupdate=text("revision + 1"))
    colour: Mapped[str | None] = mapped_column(server_default="grey")
    secret: Mapped[str | None] = mapped_column(Sealed)
    settings: Mapped[dict[str, Any]] = mapped_column(MutableDict.as_mutable(JSONB), default=dict)


class Account(Signed, Base):
    __tablename__ = "accounts"
    id: Mapped[int] = mapped_column(primary_key=True)
    balance: Mapped[int] = mapped_column(CheckConstraint("balance >= 0"), default=10)
    doubled: Mapped[int] = mapped_column(Computed("balance * 2", persisted=True))
    entries: Mapped[list["Entry"]] = relationship(
        back_populates="account", cascade="all, delete-orphan"
    )


class Entry(Signed, Base):
    __tablename__ = "entries"
    id: Mapped[int] = mapped_column(primary_key=True)
    account_id: Mapped[int] = mapped_column(ForeignKey(Account.id))
    account: Mapped[Account] = relationship(back_populates="entries")


class Note(Signed, Base):
    __tablename__ = "notes"
    id: Mapped[int] = mapped_column(primary_key=True)
    account_id: Mapped[int | None] = mapped_column(ForeignKey(Account.id, initially="DEFERRED"))
    account: Mapped[Account | None] = relationship()


MODELS = [Account, Entry, Note]


def starting_rows():
    """Each job has an account, an entry and a note of its own, all with its number as their id."""
    numbers = range(1, JOBS + 1)
    accounts = f"SELECT generate_series(1, {JOBS}) UNION VALUES ({COMMON}), ({CONTESTED})"
    columns = "id, name, made_by, secret, settings"
    values = """n, 'row ' || n, 'setup', n || ':old', '{"n": 0}'"""
    yield f"INSERT INTO accounts ({columns}, balance) SELECT {values}, 10 FROM ({accounts}) AS t(n)"
    for table in ("entries", "notes"):
        yield (
            f"INSERT INTO {table} ({columns}, account_id) "
            f"SELECT {values}, n FROM unnest(ARRAY{list(numbers)}) AS n"
        )
    for model in MODELS:
        yield f"SELECT setval('{model.__tablename__}_id_seq', {2 * CONTESTED})"


@dataclass
class Hand:
    """What a step has to work with."""

    session: QueueSession
    account: Account
    entry: Entry
    note: Note
    common: Account
    follow_up: Any
    made: list
    """Held, so that the garbage collector has no say in which objects get events."""

    def new(self, model, **values):
        values.setdefault("name", f"new {actor.get()[0]}.{len(self.made)}")
        self.made.append(model(**values))
        return self.made[-1]

    def add(self, model, **values):
        self.session.add(self.new(model, **values))


def _change(instance, **values):
    for key, value in values.items():
        setattr(instance, key, value)


def _raise(error):
    raise error


def _add_and_expunge(h):
    h.add(Note)
    h.session.expunge(h.made[-1])


def _replace_note(h):
    h.session.delete(h.note)
    h.add(Note, id=inspect(h.note).identity[0])


def _undo_savepoint(h):
    savepoint = h.session.begin_nested()
    h.add(Note)
    h.session.flush()
    savepoint.rollback()


def _enqueue_for_new_row(h):
    h.add(Note)
    h.session.enqueue(h.follow_up, signature(), h.made[-1])


# Steps that most handlers are made of, and that need no SQL before the job ends.
_PLAIN_STEPS = {
    "read": lambda h: [h.account.balance, h.account.doubled, h.common.name],
    "read sealed": lambda h: [h.account.secret, h.common.secret],
    "read JSON": lambda h: dict(h.entry.settings),
    "increment": lambda h: _change(h.account, balance=h.account.balance + 1),
    "overwrite": lambda h: _change(h.entry, colour=signature()),
    "write the same": lambda h: _change(h.note, colour="grey"),
    "write NULL": lambda h: _change(h.account, colour=None),
    "overwrite sealed": lambda h: _change(h.note, secret="new"),
    "change JSON in place": lambda h: h.entry.settings.update(n=h.entry.settings["n"] + 1),
    "replace JSON": lambda h: _change(h.account, settings={"by": signature()}),
    "insert": lambda h: h.add(Note, secret="fresh", settings={"a": [1]}),
    "insert with None": lambda h: h.add(Note, colour=None, made_by=None, settings=None),
    "insert with a colour": lambda h: h.add(Note, colour="red"),
    "insert by key": lambda h: h.add(Entry, account_id=h.account.id),
    "insert by relationship": lambda h: h.add(Note, account=h.common),
    "insert by backref": lambda h: h.add(Entry, account=h.account),
    "insert a parent": lambda h: h.add(Account, balance=3),
    "insert and expunge": _add_and_expunge,
    "delete": lambda h: h.session.delete(h.note),
    "enqueue": lambda h: h.session.enqueue(h.follow_up, signature(), None) and None,
}
_RARE_STEPS = {
    "lazy load": lambda h: sorted(entry.name for entry in h.account.entries),
    "query": lambda h: h.session.scalar(select(func.count()).where(Entry.account == h.account)),
    "flush": lambda h: h.session.flush(),
    "roll back": lambda h: h.session.rollback(),
    "undo a savepoint": _undo_savepoint,
    "change sealed": lambda h: _change(h.account, secret=h.account.secret + "!"),
    "write an expression": lambda h: _change(h.entry, revision=Entry.revision + 5),
    "move to another parent": lambda h: _change(h.note, account=h.common),
    "insert a family": lambda h: h.add(Account, entries=[h.new(Entry), h.new(Entry)]),
    "insert without add()": lambda h: h.new(Entry, account=h.account) and None,
    "delete a child": lambda h: h.session.delete(h.entry),
    "make an orphan": lambda h: _change(h.entry, account=None),
    "delete and insert one key": _replace_note,
    "enqueue with a row": lambda h: h.session.enqueue(h.follow_up, signature(), h.note) and None,
    "enqueue with a new row": _enqueue_for_new_row,
    "break a unique key": lambda h: h.add(Account, name=f"row {COMMON}"),
    "break a check": lambda h: _change(h.account, balance=-100),
    "break a deferred key": lambda h: h.add(Note, account_id=-1),
    "break a type": lambda h: h.add(Note, secret=1),
    "break JSON": lambda h: _change(h.note, settings={"a set": {1}}),
    "raise": lambda h: _raise(ValueError("On purpose")),
    "abort": lambda h: _raise(Abort("On purpose")),
}
STEPS = _PLAIN_STEPS | _RARE_STEPS

_OF_SESSION = [
    *("before_flush", "before_commit", "after_commit", "after_rollback", "after_soft_rollback"),
    *("transient_to_pending", "pending_to_transient", "persistent_to_transient"),
    *("persistent_to_detached", "deleted_to_detached", "deleted_to_persistent"),
    *("before_attach", "after_attach", "detached_to_persistent", "loaded_as_persistent"),
    "do_orm_execute",
]
_OF_MAPPER = [
    *(f"{when}_{what}" for when in ("before", "after") for what in ("insert", "update", "delete")),
    *("load", "refresh", "refresh_flush", "expire"),
]
NEVER_SHARED = [
    *("after_begin", "after_transaction_create", "after_transaction_end"),
    *("after_flush", "after_flush_postexec", "pending_to_persistent", "persistent_to_deleted"),
]
"""With a listener for one of these session events, each job has a transaction of its own."""
_EVENTS = _OF_SESSION + _OF_MAPPER
_OF_OBJECTS = {*_OF_MAPPER, *(name for name in _EVENTS + NEVER_SHARED if "_to_" in name)}
_OF_OBJECTS.add("do_orm_execute")  # a flush reloads expired objects in no fixed order


@dataclass(frozen=True)
class Scenario:
    scripts: dict[int, list[str]]
    """The steps of each job, by its number."""
    listeners: list[tuple[str, type | None, bool]]
    """An event, its model if it has one, and whether the listener also writes."""
    session_options: dict[str, bool]

    @classmethod
    def draw(cls, seed):
        """Any six seeds in a row have every event that allows sharing, and one that doesn't."""
        rng = random.Random(seed)
        names, weights = list(STEPS), [6 if name in _PLAIN_STEPS else 1 for name in STEPS]
        scripts = {n: rng.choices(names, weights, k=rng.randint(1, 5)) for n in range(1, JOBS + 1)}
        turn, place = divmod(seed, 6)
        events = random.Random(turn).sample(_EVENTS, len(_EVENTS))[place::5]
        if place == 5:
            events = [NEVER_SHARED[turn % len(NEVER_SHARED)], *rng.sample(_EVENTS, 2)]
        # Only one model has listeners, and a few jobs leave it alone, so that some always share.
        model = rng.choice(MODELS)
        scripts |= {n: ["insert" if model is Entry else "overwrite"] for n in range(1, 12, 2)}
        listeners = [(e, model if e in _OF_MAPPER else None, rng.random() < 0.5) for e in events]
        options = {name: rng.random() < 0.7 for name in ("autoflush", "expire_on_commit")}
        return cls(scripts, listeners, options)

    def ending_together(self, *, is_async):
        """These hold no connection, so they can wait for each other and make a large commit."""
        plain = (n for n, steps in self.scripts.items() if _PLAIN_STEPS.keys() >= set(steps))
        return {n for n in plain if n % 2 == is_async}

    @property
    def can_share(self):
        return not any(name in NEVER_SHARED for name, _, _ in self.listeners)


class Application:
    def __init__(self, scenario, engine, async_engine):
        self.scenario = scenario
        self.Session = sessionmaker(engine, class_=QueueSession, **scenario.session_options)
        async_maker = async_sessionmaker(
            async_engine,
            class_=AsyncQueueSession,
            sync_session_class=self.Session.class_,
            **scenario.session_options,
        )
        self.jobs = JobQueue(Job, self.Session, async_maker)
        self.runs = Counter()
        self.events = defaultdict(list)
        """What each job's steps returned and its listeners saw, by the context they were in."""
        self._hands = {}
        self._declare()

    def work(self):
        """Enqueue and run all the jobs. Each one's id is its number."""
        tasks = self.jobs.tasks
        with self.Session.begin() as session:
            common, contested = session.get(Account, COMMON), session.get(Account, CONTESTED)
            for n in range(1, JOBS + RIVALS + 1):
                own = [session.get(model, n) for model in MODELS]
                name, rows = ("play", [*own, common]) if n <= JOBS else ("rival", [contested])
                session.enqueue(tasks[name + "_async" * (n % 2)], *rows)
                session.flush()
        with ExitStack() as stack:
            for name, model, writes in self.scenario.listeners:
                listening = (model or self.Session, name, self._listener(name, writes))
                event.listen(*listening)
                stack.callback(event.remove, *listening)
            self.jobs.worker(burst=True, queues=["default"], concurrency=JOBS + RIVALS).run()

    def _declare(self):
        task = self.jobs.task
        threads_due, threads_may_end = (
            self.scenario.ending_together(is_async=False),
            threading.Event(),
        )
        tasks_due, tasks_may_end = self.scenario.ending_together(is_async=True), asyncio.Event()

        def arrives(ctx, due, may_end):
            """Is it one of those that end together? The last of them lets all go."""
            is_due = ctx.job_id in due
            due.discard(ctx.job_id)
            if not due:
                may_end.set()
            return is_due

        @self.jobs.around
        def sign_in(ctx):
            actor.set((ctx.job_id, "hook"))
            return nullcontext()

        @task(name="follow_up", queue="never worked")
        def follow_up(author: str, note: Note | None): ...

        def begin(ctx, session, *rows):
            actor.set((ctx.job_id, "handler"))
            self.runs[ctx.job_id] += 1
            self._hands[ctx.job_id] = Hand(session, *rows, follow_up, [])
            return self.scenario.scripts[ctx.job_id]

        @task(name="play", max_attempts=1)
        def play(ctx: Context, account: Account, entry: Entry, note: Note, common: Account):
            steps = begin(ctx, ctx.session, account, entry, note, common)
            answers = [self._take(ctx.session, step) for step in steps]
            if arrives(ctx, threads_due, threads_may_end):
                assert threads_may_end.wait(PATIENCE)
            return answers

        @task(name="play_async", max_attempts=1)
        async def play_async(
            ctx: AsyncContext, account: Account, entry: Entry, note: Note, common: Account
        ):
            answers = []
            for step in begin(ctx, ctx.session.sync_session, account, entry, note, common):
                answers.append(await ctx.session.run_sync(self._take, step))
                await asyncio.sleep(0)  # lets the other jobs in between
            if arrives(ctx, tasks_due, tasks_may_end):
                await asyncio.wait_for(tasks_may_end.wait(), PATIENCE)
            return answers

        @task(name="rival", max_attempts=1)
        def rival(account: Account):
            account.balance += 1

        @task(name="rival_async", max_attempts=1)
        async def rival_async(account: Account):
            account.balance += 1

    def _take(self, session, step):
        number, _ = actor.get()
        self.events[number].append(("step", step))
        return STEPS[step](self._hands[number])

    def _listener(self, name, writes):
        def listener(*arguments):
            number, who = actor.get()
            if number is not None and number > JOBS:  # what a rival sees depends on the race
                return
            self.events[number].append((name, who, *filter(None, map(_describe, arguments))))
            if writes and name in ("before_flush", "before_commit"):
                hand = self._hands[number]
                if any(isinstance(each, Account) for each in hand.session.dirty):
                    hand.add(Note, colour=name)
            elif writes and name in ("before_insert", "before_update"):
                arguments[-1].colour = f"{name} by {signature()}"

        return listener


def _describe(argument):
    """What a listener can tell of it, without loading anything or counting as a read."""
    if isinstance(argument, QueueSession):
        groups = (argument.new, argument.dirty, argument.deleted)
        return [sorted(map(_describe, group)) for group in groups]
    if not isinstance(argument, Signed):
        return None
    state, values = inspect(argument), vars(argument)
    stages = ("transient", "pending", "persistent", "deleted", "detached")
    words = [type(argument).__name__, *(each for each in stages if getattr(state, each))]
    # An attribute that was never set reads as None, so only the expired ones are left out.
    for key in sorted(set(state.mapper.columns.keys()) - state.expired_attributes):
        is_by_chance = key.endswith("id") and values.get(key)
        words.append(f"{key}={'set' if is_by_chance else values.get(key)}")
    return " ".join(words)


def in_order(events):
    """A job's events, but for the order among its objects, which SQLAlchemy leaves to chance."""
    stretches = groupby(events, lambda each: each[0] in _OF_OBJECTS)
    return [sorted(alike, key=repr) if of_objects else [*alike] for of_objects, alike in stretches]
