"""What `JobQueue` and `RowQueue` share: looking at jobs, managing them, and working them."""

from dataclasses import replace
from typing import Any, TypeVar, Unpack

from sqlalchemy import Connection, and_
from sqlalchemy.orm import Session

from sqla_queue import options as check
from sqla_queue.binds import Application, Bind, Binds
from sqla_queue.db.expressions import Condition
from sqla_queue.db.sessions import SessionMethod, connection_for, engine_for, translation_of
from sqla_queue.db.tenancy import Schemas, Tenancy
from sqla_queue.durations import Duration
from sqla_queue.errors import DefinitionError
from sqla_queue.handling.around import AroundHook
from sqla_queue.handling.managers import can_call, check_function
from sqla_queue.handling.scoped import join_jobs
from sqla_queue.jobs import cancel, discard, pause, presence, reschedule, retry
from sqla_queue.jobs.headers import EnqueueHook
from sqla_queue.jobs.presence import WorkerRecord
from sqla_queue.jobs.reschedule import Move
from sqla_queue.jobs.unserved import queues_of
from sqla_queue.queries import (
    activity,
    counts,
    dead_letters,
    dependencies,
    depths,
    filters,
    flows,
    listing,
    records,
)
from sqla_queue.queries.activity import Activity
from sqla_queue.queries.counts import Counts, Overview, ScheduleCount
from sqla_queue.queries.dead_letters import DeadLetters
from sqla_queue.queries.dependencies import Dependencies
from sqla_queue.queries.depths import QueueDepth
from sqla_queue.queries.filters import JobFilter
from sqla_queue.queries.flows import Flow
from sqla_queue.queries.listing import JobPage
from sqla_queue.queries.records import JobRecord
from sqla_queue.queries.results import wait_for_result
from sqla_queue.queries.selection import autoflush, key_of, selection
from sqla_queue.schedules import records as schedules
from sqla_queue.schedules.records import ScheduleRecord
from sqla_queue.worker import lifespan
from sqla_queue.worker.definition import Lifespan, QueueDefinition
from sqla_queue.worker.settings import WorkerOptions
from sqla_queue.worker.stuck_jobs import present_names
from sqla_queue.worker.worker import Worker

Around = TypeVar("Around", bound=AroundHook)
L = TypeVar("L", bound=Lifespan)
OnEnqueue = TypeVar("OnEnqueue", bound=EnqueueHook)


class BaseQueue:
    """Methods that take a session work in its transaction, and are awaited if it is async.

    `job` is an id, a handle, a record or an instance of the model. `jobs` may be many of those.
    """

    def __init__(
        self,
        definition: QueueDefinition,
        enqueue_hooks: list[EnqueueHook],
        aging: Duration | None,
        commits: bool,
        scoped: bool,
        schemas: Schemas | None,
    ) -> None:
        if schemas is None:
            queues_of(definition.columns).without_schemas.add(definition)
        else:
            definition.tenancy = Tenancy(definition.columns, schemas)
            queues_of(definition.columns).tenancies.add(definition.tenancy)
        definition.commits = check.flag(commits, "commits")
        definition.scoped = check.flag(scoped, "scoped")
        if aging is not None:
            definition.aging = check.seconds(aging, "aging", positive=True)
        self._definition = definition
        self._columns = definition.columns
        self.model: type[Any] = definition.columns.mapper.class_
        self.table = definition.columns.table
        self._enqueue_hooks = enqueue_hooks
        if definition.binds:
            self._use(definition.binds)

    @property
    def schema(self) -> str | None:
        """`None`, except in the copies through which tools look at one tenant."""
        return self._definition.schema

    def bind(self, bind: Bind, *other_binds: Bind, context: Application | None = None) -> None:
        """Give the queue its engine or sessionmaker, or another. Running workers keep theirs.

        `context`, such as Flask's `app.app_context`, is entered to find the engine, around each
        job and around the lifespan.
        """
        if context is not None and not can_call(context):
            raise DefinitionError(
                "context= takes a function of no arguments, such as app.app_context"
            )
        self._use(Binds(self._columns.mapper, [bind, *other_binds], context))

    def _use(self, binds: Binds) -> None:
        if self._definition.scoped:
            if not binds.scoped:
                raise DefinitionError(
                    "scoped=True needs the application's scoped session, "
                    "as in JobQueue(Job, db.session, scoped=True)"
                )
            for session in binds.scoped:
                join_jobs(session)
        self._definition.binds = binds

    def worker(self, **options: Unpack[WorkerOptions]) -> Worker:
        """A worker for this process: use it in `with` or `async with`, or call its `run()`."""
        return Worker(self, **options)

    def around(self, hook: Around) -> Around:
        """Register a function that takes a job's context and returns a context manager.

        That may be async, and the function may simply yield.
        """
        check_function(hook, "around", "ctx")
        self._definition.around.append(hook)
        return hook

    def lifespan(self, function: L) -> L:
        """Register a context manager to go around each worker. What it yields is `ctx.state`."""
        lifespan.declare(self._definition, function)
        return function

    def on_enqueue(self, hook: OnEnqueue) -> OnEnqueue:
        """Register a function of a task's name, its queue and a dict of headers to add to."""
        self._enqueue_hooks.append(hook)
        return hook

    @SessionMethod
    def schemas(self, session: Session) -> list[str]:
        """What `schemas=` gives now, in order of name. Empty for a queue without it."""
        tenancy = self._definition.tenancy
        return tenancy.names(lambda: session) if tenancy else []

    @SessionMethod
    def get(self, session: Session, job: Any) -> JobRecord | None:
        """The job, live or in history."""
        key = key_of(session, self._columns, job)
        connection = connection_for(session, self._columns)
        record = records.get(connection, self._columns, key)
        found = records.with_steps(connection, self._columns, [record] if record else [])
        return record and records.with_progress(connection, self._columns, found)[0]

    @SessionMethod
    def wait(self, session: Session, job: Any, *, timeout: Duration = 60) -> Any:
        """Wait for a committed job and return its result. It holds no connection between looks.

        Raises `JobFailed` if it ends dead or cancelled, and `TimeoutError` if time runs out.
        """
        c, seconds = self._columns, check.seconds(timeout, "timeout")
        engine = engine_for(session, c)
        if self._definition.tenancy:
            engine = engine.execution_options(schema_translate_map=translation_of(session, c))
        return wait_for_result(engine, c, key_of(session, c, job), seconds)

    @SessionMethod
    def cancel(self, session: Session, jobs: Any = None, *, where: Condition | None = None) -> int:
        """Cancel unfinished jobs, and return how many. Running ones are told to stop."""
        return cancel.cancel(session, self._columns, selection(session, self._columns, jobs, where))

    @SessionMethod
    def retry(
        self,
        session: Session,
        jobs: Any = None,
        *,
        where: Condition | None = None,
        from_step: str | None = None,
    ) -> int:
        """Give dead jobs their attempts back, end the backoff of others, and return how many.

        A job goes on from its failed step. With `from_step`, dead jobs start again at that one.
        """
        chosen = selection(session, self._columns, jobs, where)
        return retry.retry(session, self._columns, chosen, from_step)

    @SessionMethod
    def reschedule(
        self,
        session: Session,
        jobs: Any = None,
        *,
        where: Condition | None = None,
        **move: Unpack[Move],
    ) -> int:
        """Give jobs that wait another time, priority or named queue, and return how many."""
        chosen = selection(session, self._columns, jobs, where)
        return reschedule.reschedule(session, self._columns, chosen, move)

    @SessionMethod
    def discard(self, session: Session, jobs: Any = None, *, where: Condition | None = None) -> int:
        """Delete dead jobs, and return how many. An application's rows only leave the queue."""
        return discard.discard(
            session, self._columns, selection(session, self._columns, jobs, where)
        )

    @SessionMethod
    def pause(self, session: Session, queue: str | None = None) -> None:
        """Stop claims from one named queue, or from all. Running jobs carry on."""
        pause.pause(session, self._columns, queue)

    @SessionMethod
    def resume(self, session: Session, queue: str | None = None) -> None:
        """Undo `pause()` for one named queue, or for all. A pause of all is undone on its own."""
        pause.resume(session, self._columns, queue)

    @SessionMethod
    def paused(self, session: Session) -> list[str]:
        """The names of the paused queues. "*" stands for all."""
        return pause.paused(session, self._columns)

    def matching(self, **wanted: Unpack[JobFilter]) -> Condition:
        """The live jobs that `find()` would give, as `where=` for the methods that change jobs."""
        return and_(*filters.conditions(self._columns, self.table, self._with_aliases(wanted)))

    @SessionMethod
    def find(
        self,
        session: Session,
        *,
        limit: int = 50,
        cursor: str | None = None,
        steps: bool = True,
        **wanted: Unpack[JobFilter],
    ) -> JobPage:
        """A page of jobs, live or in history, newest first. It has the next one's cursor.

        Without `steps`, the records' steps are not read.
        """
        connection = self._reader(session)
        page = listing.find(connection, self._columns, self._with_aliases(wanted), limit, cursor)
        found = records.with_steps(connection, self._columns, page.jobs) if steps else page.jobs
        return replace(page, jobs=records.with_progress(connection, self._columns, found))

    @SessionMethod
    def ids(self, session: Session, **wanted: Unpack[JobFilter]) -> list[Any]:
        """The ids of all live jobs that match, lowest first, however many they are."""
        return listing.ids(self._reader(session), self._columns, self._with_aliases(wanted))

    @SessionMethod
    def counts(self, session: Session, queue: str | None = None, *, exact: bool = False) -> Counts:
        """How many jobs are in each status. Beyond 250,000 it estimates, unless `exact`."""
        connection = self._reader(session)
        live = depths.depths(connection, self._columns, exact=exact)
        return counts.counts(connection, self._columns, live, queue, exact=exact)

    @SessionMethod
    def depths(self, session: Session, *, exact: bool = False) -> list[QueueDepth]:
        """The live jobs of each named queue, and how long its oldest has been due."""
        return depths.depths(self._reader(session), self._columns, exact=exact)

    @SessionMethod
    def overview(self, session: Session, *, exact: bool = False) -> Overview:
        """`counts()`, `depths()`, `paused()`, `workers()` and `schedule_counts()` in one call."""
        connection = self._reader(session)
        live = depths.depths(connection, self._columns, exact=exact)
        totals = counts.counts(connection, self._columns, live, exact=exact)
        paused, workers = self.paused(session), self.workers(session)
        return Overview(totals, live, paused, workers, self.schedule_counts(session))

    @SessionMethod
    def dead_letters(self, session: Session, *, limit: int = 50, offset: int = 0) -> DeadLetters:
        """Dead jobs grouped by task and cause, the largest groups first."""
        limit, offset = check.count(limit, "limit"), offset and check.count(offset, "offset")
        connection, names = self._reader(session), present_names(self._definition)
        return dead_letters.dead_letters(connection, self._columns, names, limit, offset)

    @SessionMethod
    def dependencies(self, session: Session, job: Any, *, limit: int = 100) -> Dependencies:
        """The jobs that this one waits for, and those that wait for it."""
        key, limit = key_of(session, self._columns, job), check.count(limit, "limit")
        return dependencies.dependencies(self._reader(session), self._columns, key, limit)

    @SessionMethod
    def flow(self, session: Session, job: Any, *, limit: int = 2_000) -> Flow:
        """This job, and all that are joined to it by waiting for each other."""
        key, limit = key_of(session, self._columns, job), check.count(limit, "limit")
        jobs = self._columns.as_jobs
        return flows.flow(self._reader(session), jobs, key[0], limit) if jobs else Flow()

    @SessionMethod
    def retry_flow(self, session: Session, job: Any) -> int:
        """Retry every dead job of this job's flow, and return how many."""
        flow = self.matching(status="dead", flow=key_of(session, self._columns, job)[0])
        return self.retry(session, where=flow)

    @SessionMethod
    def activity(
        self,
        session: Session,
        period: Duration = 3600,
        *,
        buckets: int = 60,
        queue: str | None = None,
        task: str | None = None,
    ) -> Activity:
        """Throughput, waiting times and failures over the `period` up to now."""
        return activity.activity(
            self._reader(session),
            self._columns,
            check.seconds(period, "period", positive=True),
            check.count(buckets, "buckets"),
            self._with_aliases({"queue": queue, "task": task}),
        )

    @SessionMethod
    def task_activity(
        self, session: Session, period: Duration = 3600, *, buckets: int = 1
    ) -> dict[str, Activity]:
        """`activity()` for each task that had any, by the name that its jobs carry."""
        period = check.seconds(period, "period", positive=True)
        buckets = check.count(buckets, "buckets")
        return activity.by_task(self._reader(session), self._columns, period, buckets)

    @SessionMethod
    def schedules(
        self,
        session: Session,
        *,
        task: str | None = None,
        name: str | None = None,
        overdue: bool = False,
        failing: bool = False,
        after: str | None = None,
        limit: int = 1_000,
    ) -> list[ScheduleRecord]:
        """A page of the schedules, by name. For the next page, give the last name as `after`."""
        return schedules.page(
            self._reader(session),
            self._columns,
            self._definition.crons,
            self._definition.tasks,
            task=None if task is None else check.name(task, "task"),
            name=check.name(name, "name") if name else None,
            overdue=check.flag(overdue, "overdue"),
            failing=check.flag(failing, "failing"),
            after=check.name(after, "after") if after else None,
            limit=check.count(limit, "limit"),
        )

    @SessionMethod
    def schedule_counts(self, session: Session) -> list[ScheduleCount]:
        """For each task with schedules, how many it has, and how many of those are overdue."""
        return schedules.counts(self._reader(session), self._columns, self._definition.crons)

    @SessionMethod
    def workers(self, session: Session) -> list[WorkerRecord]:
        """The live workers, and those that went silent within the last hour."""
        return presence.workers(connection_for(session, self._columns), self._columns)

    def _with_aliases(self, wanted: JobFilter) -> JobFilter:
        """A task's name finds the jobs of its aliases too. An alias finds only its own."""
        name = wanted.get("task")
        handler = self._definition.handlers.get(name) if isinstance(name, str) else None
        if handler and handler.aliases and name == handler.name:
            return wanted | {"task": (handler.name, *handler.aliases)}
        return wanted

    def _reader(self, session: Session) -> Connection:
        autoflush(session)
        return connection_for(session, self._columns)
