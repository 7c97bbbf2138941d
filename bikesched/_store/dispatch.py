"""The statements that store a node's outcomes and claim its next jobs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict, cast
from uuid import UUID

from pydantic_core import to_json

from bikesched._model.new_jobs import NewJobs
from bikesched._store.columns import folded
from bikesched._store.inserts import Holders, insert_arguments
from bikesched._store.lanes import PAST_ALL
from bikesched._store.nodes import RunningJob
from bikesched._store.session import Session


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
    at_risk: str | None  # JSON: see _run/renames.py
    created_at: float  # seconds since the epoch
    queue_delay: float
    crashes: int
    cohort: int | None  # for a suspect: how many suspects may share a node with it. None: one
    blame: int | None  # for a suspect: the evidence against it
    restarts: int | None
    key_generation: int | None  # how often it was retried with new keys
    has_unique_key: bool
    has_threads: bool | None  # an earlier run has abandoned a thread, which may still be running


@dataclass(slots=True)
class Outcomes:
    """How some runs ended, as `bikesched_finish` takes it."""

    names: set[str] = field(default_factory=set)
    succeeded: list[UUID] = field(default_factory=list)
    runs: list[int] = field(default_factory=list)
    results: list[str | None] = field(default_factory=list)
    others: list[dict[str, object]] = field(default_factory=list)


class Claim(NamedTuple):
    """What to claim. The lists have an element for each lane."""

    wanted: int
    lanes: list[str] | None = None
    cursors: list[bytes] | None = None
    cutoff: bytes | None = None  # the cursor of the best lane that was left out: no job after it is claimed
    node_rooms: list[int | None] | None = None  # what the handler's `slots` leave on this node
    pass_permits_of: list[UUID] | None = None  # finished jobs whose groups' next jobs should compete in this claim
    largest: int | None = None  # the size of the largest payload that the node has memory for
    rated: bool = False  # some lane has a rate limit
    fair: bool = False  # the lanes are of one name, whose groups take turns
    last_keys: list[bytes | None] | None = None  # the sort keys after which it need not look


@dataclass(slots=True)
class Answer:
    """The result of `finish_and_claim`."""

    jobs: list[ClaimedJob]
    cursors: list[bytes | None] | None  # None for a lane that is empty, and as a whole if no claim was made
    holds: list[float | None]  # the seconds for which a limit or a pause closes each lane
    has_turns: bool | None = None  # after a fair claim: whether groups are still in line
    lost: Sequence[UUID] = ()  # outcomes that did not count, because the job has another run by now
    overruled: Sequence[UUID] = ()  # outcomes that a cancel has replaced
    skipped: Sequence[UUID] = ()  # outcomes that were not stored and must be sent again, as when the job is locked


_NO_CLAIM = Claim(0)


async def finish_and_claim(
    session: Session, node_id: UUID, history: float | None, outcomes: Outcomes | None, claim: Claim | None
) -> Answer:
    """Store the outcomes and then claim, in one commit."""
    claim = claim or _NO_CLAIM
    if claim.rated or claim.pass_permits_of:
        session.checking_clock()
    claiming = (
        history,
        claim.wanted and session.batch_size(claim.wanted),
        claim.lanes,
        claim.cursors,
        claim.cutoff,
        claim.node_rooms,
    )
    if outcomes is None:
        *jobs, last = await session.call("claim", node_id, *claiming, claim.largest, claim.fair, claim.last_keys)
        return Answer(cast("list[ClaimedJob]", jobs), last["cursors"], last["holds"], last["has_turns"])
    others = to_json(outcomes.others).decode() if outcomes.others else None
    finish = list(outcomes.names), outcomes.succeeded, folded(outcomes.runs), folded(outcomes.results), others
    *jobs, last = await session.fetch(
        "finish_and_claim",
        node_id,
        *finish,
        *claiming,
        claim.pass_permits_of,
        claim.largest,
        claim.fair,
        claim.last_keys,
    )
    lost, overruled, skipped = last["lost"] or (), last["overruled"] or (), last["skipped"] or ()
    return Answer(
        cast("list[ClaimedJob]", jobs), last["cursors"], last["holds"], last["has_turns"], lost, overruled, skipped
    )


async def insert_and_claim(
    session: Session, node_id: UUID, history: float | None, jobs: NewJobs
) -> tuple[list[ClaimedJob], Holders]:
    """Store jobs that are due and share a lane, and claim them in the same commit."""
    arguments = insert_arguments(session, jobs, history)
    *claimed, last = await session.fetch("insert_and_claim", *arguments, node_id, PAST_ALL)
    return cast("list[ClaimedJob]", claimed), last["holders"]


async def park_outcome(session: Session, node_id: UUID, job: RunningJob, outcome: Outcomes) -> None:
    """Leave the outcome of a locked job for another node to store."""
    result, other = (None, to_json(outcome.others).decode()) if outcome.others else (outcome.results[0], None)
    await session.call("park_outcome", node_id, *job, result, other)


async def release_unstarted(session: Session, node_id: UUID, jobs: list[RunningJob]) -> None:
    """Hand back jobs that the node claimed and never started. The fence ignores those whose runs have ended."""
    # If the job has failed, the run that was lost may have been the one for its failure handler.
    released = {"kind": "released", "unstarted": True, "has_failure_handler": True}
    others = [{"id": str(job.id), "run": job.run, **released} for job in jobs]
    await finish_and_claim(session, node_id, None, Outcomes({job.name for job in jobs}, others=others), None)
