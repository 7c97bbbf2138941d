"""The statement that stores a node's outcomes and claims its next jobs."""

from __future__ import annotations

from collections.abc import Awaitable
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict
from uuid import UUID

import asyncpg
from pydantic_core import to_json

from bikesched._model.new_jobs import NewJobs
from bikesched._store.columns import folded
from bikesched._store.inserts import insert_arguments
from bikesched._store.session import Session

PAST_ALL = b"\xff" * 29  # a place after every job's


class ClaimedJob(TypedDict):
    """A row of `bikesched_claim`."""

    id: UUID
    run: int  # the fence: a write counts only if it names the job's latest run
    lane: int  # the position of its lane in the claim, from 1
    payload: str
    attempt: int
    max_attempts: int | None  # None where the handler's setting applies
    run_timeout: float | None  # likewise
    reference: str | None
    group_key: str | None
    metadata: str | None  # JSON
    occurrence: str | None  # JSON, for a job that a recurrence made
    fate: str | None  # JSON, for a job that is to be unwound
    created_at: float  # seconds since the epoch
    queue_delay: float


@dataclass(slots=True)
class Outcomes:
    """How some runs ended, as `bikesched_finish` takes it."""

    names: set[str] = field(default_factory=set)
    succeeded: list[UUID] = field(default_factory=list)
    runs: list[int] = field(default_factory=list)
    results: list[str | None] = field(default_factory=list)
    others: list[dict[str, object]] = field(default_factory=list)


class Claim(NamedTuple):
    """In the order of `bikesched_claim`."""

    wanted: int
    lanes: list[str] | None = None
    cursors: list[bytes] | None = None
    cutoff: bytes | None = None
    node_rooms: list[int | None] | None = None
    passing_turns: list[UUID] | None = None  # for `bikesched_pass_permits`


def exchange(
    session: Session, node_id: UUID, history: float | None, outcomes: Outcomes | None, claim: Claim | None
) -> Awaitable[list[asyncpg.Record]]:
    """A row for each job that was claimed, and a last one with `cursors` and `holds`.

    With outcomes, that one also has `lost` and `overruled`.
    """
    *claiming, passing_turns = claim or Claim(0)
    if outcomes is None:
        return session.call("claim", node_id, history, *claiming)
    others = to_json(outcomes.others).decode() if outcomes.others else None
    finish = list(outcomes.names), outcomes.succeeded, folded(outcomes.runs), folded(outcomes.results), others
    return session.fetch("finish_and_claim", node_id, *finish, history, *claiming, passing_turns)


def insert_and_claim(
    session: Session, node_id: UUID, history: float | None, jobs: NewJobs
) -> Awaitable[list[asyncpg.Record]]:
    """For jobs that are due and share a lane. The rows are as those of `exchange`, and each has `holders`."""
    return session.fetch("insert_and_claim", *insert_arguments(session, jobs, history), node_id, PAST_ALL)
