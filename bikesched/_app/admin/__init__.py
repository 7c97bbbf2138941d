"""The operator's API: `bikesched.admin`."""

from bikesched._app.admin.admin import Admin
from bikesched._app.admin.filters import JobFilter
from bikesched._app.admin.records import (
    Activity,
    Attention,
    Backlog,
    Counts,
    EventInfo,
    FailureGroup,
    HistoryEntry,
    JobDetail,
    MissedEvent,
    NodeInfo,
    Page,
    QueueInfo,
)

__all__ = [
    "Activity",
    "Admin",
    "Attention",
    "Backlog",
    "Counts",
    "EventInfo",
    "FailureGroup",
    "HistoryEntry",
    "JobDetail",
    "JobFilter",
    "MissedEvent",
    "NodeInfo",
    "Page",
    "QueueInfo",
]
