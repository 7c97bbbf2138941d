"""Writing and reading the items of streams."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypedDict, cast
from uuid import UUID

from pydantic_core import from_json, to_json

from bikesched._base.errors import JobNotFound
from bikesched._store.batcher import SKIPPED, Skipped
from bikesched._store.session import Session

# What becomes of an attempt's items. Those of an interrupted one stay until its step emits to that stream again.
Fate = Literal["kept", "interrupted", "void"]


class Chunk(NamedTuple):
    """Consecutive items of one attempt. The fields are in the order of the arguments of `bikesched_emit`."""

    job_id: UUID
    run: int
    serial: int  # rises within a run
    stream: str
    keep: int | None
    step: str
    attempt: int  # tells the run's attempts apart, whatever their step
    size: int
    items: str


class Verdict(NamedTuple):
    """Whether an attempt's items in one stream stay."""

    job_id: UUID
    stream: str
    run: int
    attempt: int
    fate: Fate


class SingleItem(NamedTuple):
    """What `job.emit` stores."""

    job_id: UUID
    stream: str
    keep: int | None
    step: str
    items: str


@dataclass(frozen=True, slots=True)
class Emitted:
    """What is stored together with a step's record. The record waits until the items before it are `stored`."""

    stored: asyncio.Future[BaseException | None]
    verdicts: Sequence[Verdict] = ()
    item: SingleItem | None = None

    @property
    def weight(self) -> int:
        return 0 if self.item is None else len(self.item.items)

    async def items_stored(self) -> None:
        if (error := await asyncio.shield(self.stored)) is not None:
            raise error


class Entry(NamedTuple):
    """A chunk whose items end at the position `last`, or a retraction at that position."""

    last: int
    step: str
    retracts: int | None
    texts: list[str]


@dataclass(slots=True)
class StreamPage:
    """What follows a position in a stream.

    Attributes:
        ended: The job has ended. None if there is no such job.
        blocked: A lock or a restart was in the way, and nothing was read.
        watched: The job was already flagged for notifications.
        last: The stream's last position.
        first: The items up to this position are no longer kept, though their chunk may be.
        expired: Restarts have deleted the items and retractions up to this position.
        more: The entries stop short of `last`.
    """

    ended: bool | None
    blocked: bool
    watched: bool
    last: int
    first: int
    expired: int
    more: bool = False
    entries: list[Entry] = field(default_factory=list)


class StoredStream(TypedDict):
    """A row of `bikesched_list_streams`."""

    name: str
    keep: int | None
    last: int
    count: int


def packed(texts: Sequence[str]) -> str:
    """The stored form of a chunk's items."""
    return to_json(texts).decode()


async def store_chunks(session: Session, writes: list[list[Chunk]], node_id: UUID) -> list[bool | Skipped]:
    """Each write holds the chunks of one run. Its answer is False if that run has lost its job."""
    chunks = [chunk for write in writes for chunk in write]
    [row] = await session.call("emit", node_id, *zip(*chunks, strict=True))
    skipped, lost = set(row["skipped"]), {(chunks[n - 1].job_id, chunks[n - 1].run) for n in row["lost"]}
    return [SKIPPED if first.job_id in skipped else (first.job_id, first.run) not in lost for first, *_ in writes]


async def store_emitted(session: Session, effects: Sequence[Emitted], own_transaction: bool = True) -> None:
    """Call this in the transaction that has recorded the effects' steps."""
    if verdicts := [verdict for effect in effects for verdict in effect.verdicts]:
        await session.call("judge_attempts", *zip(*verdicts, strict=True), own_transaction)
    if items := [effect.item for effect in effects if effect.item is not None]:
        await session.giving_way().call("emit_once", *zip(*items, strict=True))


async def read_streams(session: Session, wanted: Sequence[tuple[UUID, str, int]]) -> list[StreamPage]:
    """A page for each job, stream and position. Once they are large together, the rest are left out."""
    pages: list[StreamPage] = []
    for row in await session.call("read_streams", *zip(*wanted, strict=True)):
        if row["last"] is None:
            first = 0 if row["keep"] is None else row["through"] - row["keep"]
            page = StreamPage(row["ended"], row["blocked"], row["watched"], row["through"], first, row["expired"])
            pages[row["n"] - 1 :] = [page]  # a second description replaces the first, and its entries
        else:
            pages[-1].entries.append(Entry(row["last"], row["step"], row["retracts"], from_json(row["items"] or "[]")))
            pages[-1].more = row["more"]
    return pages


async def last_items(session: Session, job_id: UUID, stream: str, count: int) -> list[tuple[int, str, str]]:
    """The position, step and text of a stream's last items, oldest first. Fewer if they are large, but at least one."""
    if not (rows := await session.call("last_chunks", job_id, stream, count)):
        raise JobNotFound(job_id)
    items: list[tuple[int, str, str]] = []
    for row in reversed(rows[1:]):
        texts = from_json(row["items"])[-count:]
        items += [(position, row["step"], text) for position, text in enumerate(texts, row["last"] - len(texts) + 1)]
    return items[-count:]


async def list_streams(session: Session, job_id: UUID) -> list[StoredStream]:
    if not (rows := await session.call("list_streams", job_id)):
        raise JobNotFound(job_id)
    return cast("list[StoredStream]", rows[1:])
