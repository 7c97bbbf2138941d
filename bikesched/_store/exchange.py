"""The statement that stores a node's outcomes and claims its next jobs."""

from __future__ import annotations

from typing import NamedTuple
from uuid import UUID

import asyncpg

from bikesched._model.drafts import NewJobs
from bikesched._store.columns import folded
from bikesched._store.inserts import insert_arguments
from bikesched._store.session import Session

PAST_ALL = b"\xff" * 29  # a place after every job's


class Finished(NamedTuple):
    job_id: UUID
    run: int
    name: str
    result: str | None  # of a success
    other: str | None  # any other outcome, as a JSON object for `bikesched_finish`


class Claim(NamedTuple):
    """In the order of `bikesched_claim`."""

    wanted: int
    lanes: list[str] | None = None
    heads: list[bytes] | None = None
    cutoff: bytes | None = None
    node_rooms: list[int | None] | None = None
    passing_turns: list[UUID] | None = None  # for `bikesched_pass_turns`


async def exchange(
    session: Session, node_id: UUID, history: float | None, outcomes: list[Finished], claim: Claim | None
) -> list[asyncpg.Record]:
    """A row for each job that was claimed, and a last one with `heads`, `holds`, `lost` and `overruled`."""
    succeeded = [outcome for outcome in outcomes if outcome.other is None]
    ids, runs, _, results, _ = zip(*succeeded, strict=True) if succeeded else (None,) * 5
    others = ",".join(outcome.other for outcome in outcomes if outcome.other is not None)
    names = list({outcome.name for outcome in outcomes}) or None
    finish = names, ids, folded(runs), folded(results), f"[{others}]" if others else None
    return await session.fetch("exchange", node_id, *finish, history, *(claim or Claim(0)))


async def insert_and_claim(
    session: Session, node_id: UUID, history: float | None, jobs: NewJobs
) -> list[asyncpg.Record]:
    """For jobs that are due and share a lane. The rows are as those of `exchange`, and each has `holders`."""
    return await session.fetch("insert_and_claim", *insert_arguments(session, jobs, history), node_id, PAST_ALL)
