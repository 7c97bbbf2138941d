"""A working node in the database: declaring its handlers, heartbeats, polling, recovery and leaving."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypedDict, cast
from uuid import UUID

from bikesched._base.arguments import seconds
from bikesched._model.limits import Limits, Rate
from bikesched._model.settings import Settings
from bikesched._store.release import release
from bikesched._store.session import Session


class HandlerDeclaration(NamedTuple):
    name: str
    queue: str | None
    priority: int | None
    limits: Limits
    literals: list[int]  # see _run/renames.py
    fingerprint: str  # the short one: see _run/fingerprint.py


class Activity(NamedTuple):
    """What a node is running, and what it has done since its last heartbeat."""

    busy_slots: int
    started: int
    succeeded: int
    failed: int
    queue_delay: float  # seconds, summed over the runs that started


class Peer(TypedDict):
    """The last heartbeat of another node."""

    id: str
    beat: float  # tells this heartbeat from the node's others
    timeout: float  # its node_timeout
    age: float  # seconds, by the database's clock, which may have stepped since
    connected: bool  # False if the connection that sent an overdue heartbeat has closed


class HeartbeatAnswer(NamedTuple):
    was_dead: bool  # other nodes had declared this one dead
    peers: list[Peer]
    clock: float  # the database's as the answer came, in seconds of the epoch


class Poll(TypedDict):
    """All that notifications would have said."""

    lanes: list[str]
    cursors: list[bytes]
    cancelled: list[UUID]
    inbox: bool
    silent_callers: bool  # a transaction is open that will send no notification
    next_timer: float | None  # seconds from now
    next_tick: float | None  # likewise
    next_limit: float | None  # likewise
    clock_peak: float | None  # no earlier than any time that the clock showed before it was last set, if it ever was
    reads: int  # how many index entries it read to find the lanes


class RunningJob(NamedTuple):
    id: UUID
    run: int
    name: str


@dataclass(slots=True)
class Recovered:
    count: int  # jobs taken back from dead nodes
    locked: list[UUID]  # those that a lock has kept from being taken back
    peers: list[Peer]
    own_jobs: list[RunningJob]  # what the database has as running on the node that asked
    reads: int  # how many index entries it read to find the running jobs


async def declare_handlers(session: Session, node_id: UUID, handlers: Sequence[HandlerDeclaration]) -> None:
    code = {handler.name: {"digests": handler.literals, "fingerprint": handler.fingerprint} for handler in handlers}
    await session.call("store_literals", node_id, json.dumps(code, ensure_ascii=False))
    await session.call("add_handlers", node_id, [handler.name for handler in handlers])
    await session.call("try_held_jobs", [handler.name for handler in handlers])
    await session.call("declare_handlers", json.dumps(list(map(_handler_row, handlers)), ensure_ascii=False))


async def heartbeat(
    session: Session, node_id: UUID, node_name: str, settings: Settings, handlers: list[str], activity: Activity
) -> HeartbeatAnswer:
    sent = time.monotonic()
    [row] = await session.call(
        "heartbeat", node_id, node_name, os.getpid(), settings.slots, settings.queues and sorted(settings.queues),
        handlers, settings.node_timeout, settings.retention, settings.failed_retention, activity.busy_slots,
        activity.started, activity.succeeded, activity.failed, activity.queue_delay, release().version,
    )  # fmt: skip
    clock = row["clock"] + time.monotonic() - sent  # it was read at the statement's start, and the commit's time varies
    return HeartbeatAnswer(row["was_dead"], json.loads(row["peers"]), clock)


async def poll(session: Session, running: list[UUID], declared: list[str], skipped: list[UUID]) -> Poll:
    """`running` are the jobs to check for a cancel. The other two are as for `due_recurrences`."""
    [row] = await session.fetch("poll", running, declared, skipped)
    return cast(Poll, row)


async def recover(session: Session, node_id: UUID, silent: list[Peer]) -> Recovered:
    """Take back the jobs of dead nodes. The `silent` ones are dead too, unless they have beaten again."""
    [row] = await session.call("recover", node_id, [peer["id"] for peer in silent], [peer["beat"] for peer in silent])
    own_jobs = list(map(RunningJob, row["own_ids"], row["own_runs"], row["own_names"])) if row["own_ids"] else []
    return Recovered(row["recovered"], row["locked"], json.loads(row["peers"]), own_jobs, row["reads"])


async def recover_jobs(session: Session, ids: list[UUID]) -> tuple[int, list[UUID]]:
    """Try again for jobs that were locked. Returns how many were taken back, and those that are still locked."""
    [row] = await session.call("recover_jobs", ids)
    return row["recovered"], row["locked"]


async def report_stall(session: Session, node_id: UUID, job_id: UUID, location: str) -> None:
    await session.call("report_stall", node_id, job_id, location)


async def forfeit_jobs(session: Session, node_id: UUID) -> None:
    """Give up the node's jobs as if it had crashed."""
    await session.call("forfeit_jobs", node_id)


async def locks_left_behind(session: Session) -> list[str]:
    """A sentence for each transaction of a lost node that a live node's role may not end, with the remedy."""
    return [
        f"process {row['pid']} of role {row['holder']!r} keeps the locks of a lost node, and bikesched may not end it; "
        f"{row['remedy']}"
        for row in await session.call("missing_grants")
    ]


async def leave(session: Session, node_id: UUID) -> None:
    """Mark the node as stopped, and release any jobs that it still holds."""
    await session.call("leave", node_id)


def _handler_row(handler: HandlerDeclaration) -> dict[str, object]:
    def rate(prefix: str, given: Rate | None) -> dict[str, object]:
        return {f"{prefix}_count": given.count, f"{prefix}_per": seconds(given.per, "per")} if given else {}

    limits = handler.limits
    return {
        "name": handler.name, "queue": handler.queue, "priority": handler.priority,
        "concurrency": limits.concurrency, "group_concurrency": limits.group_concurrency, "fair": limits.fair,
        **rate("rate", limits.rate), **rate("group_rate", limits.group_rate),
    }  # fmt: skip
