"""An asyncio job scheduler with durable steps that needs nothing but PostgreSQL.

Each layer imports only from those listed before it:

    _base         errors, argument checks and small utilities
    _codec        serialization of payloads and results
    _recurrence   cron and other rules for recurring jobs
    _model        values and rules, with no I/O
    _store        all access to PostgreSQL
    _run          one run of one job
    _node         one node: its dispatcher and background services
    _embedded     the embedded PostgreSQL server
    _app          the public objects, and the internal API for the packages below
    web, testing, contrib, _cli   the web UI, test harness, integrations and command line
"""

from bikesched._app.admin.admin import Admin
from bikesched._app.admin.filters import JobFilter
from bikesched._app.bikesched import Bikesched
from bikesched._app.blocking.admin import BlockingAdmin
from bikesched._app.blocking.client import Blocking
from bikesched._app.blocking.handles import BlockingHandle, BlockingQueue, BlockingRecurring
from bikesched._app.handle import JobHandle
from bikesched._app.health import Health
from bikesched._app.queue import Queue
from bikesched._app.recurring import Recurring
from bikesched._base.errors import (
    BikeschedError,
    CursorExpired,
    DatabaseError,
    DatabaseUnavailable,
    ErrorInfo,
    InvalidArgument,
    JobCancelled,
    JobFailed,
    JobNotFound,
    MailboxFull,
    MissingExtra,
    MissingKey,
    PermanentError,
    ProcessDied,
    RetryRefused,
    SchemaError,
    SerializationError,
    StepFailed,
    StreamFull,
    Suspended,
    UsageError,
    WaitTimeout,
    WrongType,
)
from bikesched._codec.encryption import Encrypted
from bikesched._codec.serialization import JsonSerializer, Serializer
from bikesched._embedded import Embedded
from bikesched._model.admin import Counts, EventInfo, Page
from bikesched._model.audit import AuditEntry, DeleteCount, ErrorCount, Selection, Stored
from bikesched._model.info import JobInfo, JobState, Occurrence, Progress, StepInfo
from bikesched._model.job_detail import HeldJob, HistoryEntry, JobDetail, MissedEvent, StepAttempt, Wait
from bikesched._model.limit_info import LimitInfo, LimitWaiter
from bikesched._model.limits import Rate
from bikesched._model.mailbox_info import MailboxInfo, MessageInfo
from bikesched._model.mailboxes import Mailbox
from bikesched._model.observations import (
    EventPublished,
    ItemsEmitted,
    JobScheduled,
    MessageSent,
    Observation,
    RunEnded,
    RunStarted,
    StepEnded,
)
from bikesched._model.overview import (
    Activity,
    Attention,
    Backlog,
    FailureGroup,
    GroupBacklog,
    Known,
    NameStatistics,
    NodeInfo,
    QueueInfo,
)
from bikesched._model.recurring import RecurringInfo
from bikesched._model.reencryption import Reencryption
from bikesched._model.retry import Retry
from bikesched._model.retry_plan import RetryCount, RetryPlan, RetryStep
from bikesched._model.shared_limits import Limit, RetryAfter
from bikesched._model.streams import Item, Retracted, Stream, StreamInfo
from bikesched._model.typed import TypedEvent, TypedJob
from bikesched._recurrence.rules import Cron, Daily, FixedDelay, FixedRate, Recurrence, Weekly
from bikesched._run.blocking_job import BlockingJob
from bikesched._run.children import ChildJob
from bikesched._run.context import CurrentStep, LogFilter, current_step
from bikesched._run.job import Job, current_job
from bikesched._run.registry import Handlers

__all__ = [
    "Activity",
    "Admin",
    "Attention",
    "AuditEntry",
    "Backlog",
    "Bikesched",
    "BikeschedError",
    "Blocking",
    "BlockingAdmin",
    "BlockingHandle",
    "BlockingJob",
    "BlockingQueue",
    "BlockingRecurring",
    "ChildJob",
    "Counts",
    "Cron",
    "CurrentStep",
    "CursorExpired",
    "Daily",
    "DatabaseError",
    "DatabaseUnavailable",
    "DeleteCount",
    "Embedded",
    "Encrypted",
    "ErrorCount",
    "ErrorInfo",
    "EventInfo",
    "EventPublished",
    "FailureGroup",
    "FixedDelay",
    "FixedRate",
    "GroupBacklog",
    "Handlers",
    "Health",
    "HeldJob",
    "HistoryEntry",
    "InvalidArgument",
    "Item",
    "ItemsEmitted",
    "Job",
    "JobCancelled",
    "JobDetail",
    "JobFailed",
    "JobFilter",
    "JobHandle",
    "JobInfo",
    "JobNotFound",
    "JobScheduled",
    "JobState",
    "JsonSerializer",
    "Known",
    "Limit",
    "LimitInfo",
    "LimitWaiter",
    "LogFilter",
    "Mailbox",
    "MailboxFull",
    "MailboxInfo",
    "MessageInfo",
    "MessageSent",
    "MissedEvent",
    "MissingExtra",
    "MissingKey",
    "NameStatistics",
    "NodeInfo",
    "Observation",
    "Occurrence",
    "Page",
    "PermanentError",
    "ProcessDied",
    "Progress",
    "Queue",
    "QueueInfo",
    "Rate",
    "Recurrence",
    "Recurring",
    "RecurringInfo",
    "Reencryption",
    "Retracted",
    "Retry",
    "RetryAfter",
    "RetryCount",
    "RetryPlan",
    "RetryRefused",
    "RetryStep",
    "RunEnded",
    "RunStarted",
    "SchemaError",
    "Selection",
    "SerializationError",
    "Serializer",
    "StepAttempt",
    "StepEnded",
    "StepFailed",
    "StepInfo",
    "Stored",
    "Stream",
    "StreamFull",
    "StreamInfo",
    "Suspended",
    "TypedEvent",
    "TypedJob",
    "UsageError",
    "Wait",
    "WaitTimeout",
    "Weekly",
    "WrongType",
    "current_job",
    "current_step",
]
