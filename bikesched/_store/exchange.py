"""The statement that stores a node's outcomes and claims its next jobs."""

from __future__ import annotations

from typing import NamedTuple
from uuid import UUID

import asyncpg

from bikesched._store.session import Session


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


async def exchange(
    session: Session, node_id: UUID, history: float | None, outcomes: list[Finished], claim: Claim | None
) -> list[asyncpg.Record]:
    """A row for each job that was claimed, and a last one with `heads`, `holds`, `lost` and `overruled`."""
    succeeded = [outcome for outcome in outcomes if outcome.other is None]
    ids, runs, _, results, _ = zip(*succeeded, strict=True) if succeeded else (None,) * 5
    others = ",".join(outcome.other for outcome in outcomes if outcome.other is not None)
    names = list({outcome.name for outcome in outcomes}) or None
    return await session.fetch(
        "exchange", node_id, names, ids, runs, results, f"[{others}]" if others else None, history, *(claim or Claim(0))
    )
