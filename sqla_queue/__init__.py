"""A job queue and event bus in the PostgreSQL that your SQLAlchemy application already runs."""

from sqla_queue import listeners
from sqla_queue import migration as migration  # waits for Alembic, and doesn't import it
from sqla_queue.claims.claim import claim_statement
from sqla_queue.codec.references import Locked
from sqla_queue.errors import (
    Abort,
    ArgumentError,
    DefinitionError,
    JobFailed,
    JobNotFound,
    LeaseLost,
    QueueError,
    Retry,
    SchemaError,
    Snooze,
    TransactionError,
)
from sqla_queue.events.broker import Broker, BrokerError, Message
from sqla_queue.events.groups import GroupRecord
from sqla_queue.events.kafka import Kafka
from sqla_queue.events.live import AsyncEvents, Event, Events, listen
from sqla_queue.events.rabbitmq import RabbitMQ
from sqla_queue.events.topic import Topic
from sqla_queue.handling.context import AsyncContext, Context, JobContext
from sqla_queue.jobs.handles import JobBatch, JobHandle
from sqla_queue.jobs.limits import Limit
from sqla_queue.jobs.presence import WorkerRecord
from sqla_queue.queries.activity import Activity
from sqla_queue.queries.counts import Counts, Overview, ScheduleCount
from sqla_queue.queries.dead_letters import DeadLetterGroup
from sqla_queue.queries.dependencies import Dependencies
from sqla_queue.queries.depths import QueueDepth
from sqla_queue.queries.listing import JobPage
from sqla_queue.queries.records import AttemptError, JobRecord
from sqla_queue.queries.steps import StepRecord
from sqla_queue.queue import JobQueue
from sqla_queue.row_queue import RowQueue
from sqla_queue.schedules import ScheduleRecord
from sqla_queue.schema import JobMixin, QueueMixin
from sqla_queue.session import (
    AsyncQueueSession,
    QueueSession,
    QueueSessionMixin,
    claim,
    complete,
    enqueue,
    enqueue_many,
    fail,
    heartbeat,
    publish,
    release,
)
from sqla_queue.status import Status
from sqla_queue.task import Task
from sqla_queue.worker.health import Health
from sqla_queue.worker.worker import Worker

listeners.register()

__all__ = [
    "Abort",
    "Activity",
    "ArgumentError",
    "AsyncContext",
    "AsyncEvents",
    "AsyncQueueSession",
    "AttemptError",
    "Broker",
    "BrokerError",
    "Context",
    "Counts",
    "DeadLetterGroup",
    "DefinitionError",
    "Dependencies",
    "Event",
    "Events",
    "GroupRecord",
    "Health",
    "JobBatch",
    "JobContext",
    "JobFailed",
    "JobHandle",
    "JobMixin",
    "JobNotFound",
    "JobPage",
    "JobQueue",
    "JobRecord",
    "Kafka",
    "LeaseLost",
    "Limit",
    "Locked",
    "Message",
    "Overview",
    "QueueDepth",
    "QueueError",
    "QueueMixin",
    "QueueSession",
    "QueueSessionMixin",
    "RabbitMQ",
    "Retry",
    "RowQueue",
    "ScheduleCount",
    "ScheduleRecord",
    "SchemaError",
    "Snooze",
    "Status",
    "StepRecord",
    "Task",
    "Topic",
    "TransactionError",
    "Worker",
    "WorkerRecord",
    "claim",
    "claim_statement",
    "complete",
    "enqueue",
    "enqueue_many",
    "fail",
    "heartbeat",
    "listen",
    "publish",
    "release",
]
