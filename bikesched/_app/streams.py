"""Reading a job's stream, for handles and admin."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import Any
from uuid import UUID

from bikesched._base.errors import CursorExpired, InvalidArgument, MissingKey, SerializationError
from bikesched._model.streams import Cursors, Item, Retracted, Stream, StreamInfo
from bikesched._node.node import Node
from bikesched._run.handle_waits import refuse_endless_wait, wait_for_job
from bikesched._store.streams import last_items, list_streams

ITEMS_IN_A_TURN = 64  # of the event loop, so that readers who catch up leave time for the node's other work
MAX_RECENT = 2 * 2**20  # characters, after which further streams are described without their items

Load = Callable[[str, str], Any]  # takes a stored text, and what to call it in an error


class Reader:
    """One reader's place in a stream. Making it checks the cursor's form."""

    def __init__(self, job_id: UUID, name: str, after: object, load: Load) -> None:
        self._job_id = job_id
        self._name = name
        self._load = load
        self._cursors = Cursors(job_id, name)
        self._start = self._position = self._cursors.position(after)

    async def follow(self, node: Node) -> AsyncGenerator[Item[Any] | Retracted]:
        """Ends with the job."""
        refuse_endless_wait(
            self._job_id, "Following a stream", "Use handle.latest(), or return the items from their step"
        )
        cursor_at, load, what = self._cursors.at, self._load, f"an item of stream {self._name!r}"
        seen: dict[str, int] = {}  # by step, the last position that this reader was given
        node.listen()
        with node.feeds.following(self._job_id, self._name) as feed:
            while True:
                page = await wait_for_job(node.store, self._job_id, node.feeds.page(feed, self._position))
                if self._position > page.last:
                    raise InvalidArgument(f"after is a cursor that stream {self._name!r} has not given out")
                if self._position < page.expired and (self._start or seen):  # otherwise the reader has nothing yet
                    raise CursorExpired(
                        f"the cursor is too old: a restart has deleted what came after it in stream {self._name!r}, "
                        "which may include a retraction. Drop the items that you have, and read from the start"
                    )
                done = max(self._position, page.first)
                for last, step, retracts, texts in page.entries:
                    if retracts is None:
                        seen[step] = last
                    elif max(self._start, seen.get(step, 0)) > retracts:
                        yield Retracted(cursor_at(last), step, cursor_at(retracts))
                    for position in range(max(done, last - len(texts)) + 1, last + 1):
                        try:
                            value = load(texts[position - last - 1], what)
                        except MissingKey:  # skipping the item would not help
                            raise
                        except SerializationError as error:
                            raise SerializationError(
                                f"{error}. To skip it, read after={cursor_at(position)!r}"
                            ) from None
                        yield Item(cursor_at(position), step, value)
                        if position % ITEMS_IN_A_TURN == 0:
                            await asyncio.sleep(0)
                self._position = page.entries[-1].last if page.more else page.last
                if page.ended and not page.more:
                    return


def follow(node: Node, job_id: UUID, stream: Stream[Any], after: object) -> AsyncGenerator[Item[Any] | Retracted]:
    return Reader(job_id, stream.name, after, node.context.builder.codecs.of(stream.item_type).load).follow(node)


async def latest(node: Node, job_id: UUID, stream: Stream[Any]) -> Any:
    items = await node.store.run(partial(last_items, job_id=job_id, stream=stream.name, count=1))
    codec = node.context.builder.codecs.of(stream.item_type)
    return next((codec.load(text, f"the latest item of stream {stream.name!r}") for _, _, text in items), None)


def follow_stored(node: Node, job_id: UUID, name: str, after: object) -> AsyncGenerator[Item[str] | Retracted]:
    return Reader(job_id, name, after, lambda text, _: node.context.builder.codecs.shown_as_json(text)).follow(node)


async def describe(node: Node, job_id: UUID, recent: int) -> list[StreamInfo]:
    described, size, shown = [], 0, node.context.builder.codecs.shown_as_json
    for row in await node.store.run(partial(list_streams, job_id=job_id)):
        name, count = row["name"], min(recent, row["count"]) if size < MAX_RECENT else 0
        found = await node.store.run(partial(last_items, job_id=job_id, stream=name, count=count)) if count else []
        cursors = Cursors(job_id, name)
        items = tuple(Item(cursors.at(position), step, shown(text)) for position, step, text in found)
        size += sum(len(item.value) for item in items)
        described.append(StreamInfo(name, row["keep"], row["count"], cursors.at(row["last"]), items))
    return described
