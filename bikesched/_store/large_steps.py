"""Reading large step results apart from small ones, and only as fast as the node has memory for them."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import Any
from uuid import UUID

from bikesched._base.budget import SIZE_CLASSES, Budget, size_class
from bikesched._store.event_payloads import EventPayloads
from bikesched._store.session import Session

Row = Mapping[str, Any]
RunOperation = Callable[[Callable[[Session], Awaitable[Any]]], Awaitable[Any]]

PACE = 500e6  # bytes a second: a run that gets 15 MB to parse is followed by 30 ms in which no other gets any


class SharedResults:
    """Fills in the results that a step only refers to: a large event, or the large results of its children."""

    def __init__(self, run_by_size: Sequence[RunOperation]) -> None:
        """`run_by_size` has a function for each size class."""
        self._run_by_size = run_by_size
        self._events = EventPayloads()
        self._reading = [asyncio.Lock() for _ in SIZE_CLASSES]  # so that they take few connections

    async def filled(self, job_id: UUID, step: Row) -> Row:
        """Call this for a row that has `shared_bytes`."""
        run = self._run_by_size[index := size_class(step["shared_bytes"])]
        async with self._reading[index]:
            if (event_id := step["shared_event"]) is not None:
                result = self._events.kept(event_id) or await run(partial(self._events.read, event_id))
            else:
                result = await self._with_results(run, job_id, json.loads(step["result"]))
        return {**dict(step.items()), "result": result}

    async def _with_results(self, run: RunOperation, parent: UUID, outcomes: list[list[Any]]) -> str:
        """Replace each reference that `bikesched_settle_children` left, a few megabytes at a time."""
        references = [outcome for outcome in outcomes if len(outcome) == 3]
        texts, done = dict[int, str](), 0
        while some := references[done : done + 1000]:
            for (position, _, _), text in zip(some, await run(partial(_results, parent, some)), strict=False):
                if text is not None:  # otherwise the child counts as deleted
                    texts[position] = json.dumps([position, text], ensure_ascii=False)
                done += 1
        parts = (texts.get(outcome[0]) if len(outcome) == 3 else json.dumps(outcome) for outcome in outcomes)
        return f"[{','.join(filter(None, parts))}]"


async def _results(parent: UUID, references: list[list[Any]], session: Session) -> list[str | None]:
    _, ids, runs = zip(*references[: session.batch_size(len(references))], strict=True)
    return [row["result"] for row in await session.call("child_results", parent, ids, runs)]


class StepMemory:
    """The memory that runs hold in the steps that they have read. A run that holds some never waits for more.

    Attributes:
        while_waiting: Gives a context for a job that has to wait, in which other jobs may use its slot.
    """

    def __init__(self) -> None:
        self.while_waiting: Callable[[UUID], AbstractAsyncContextManager[object]] = nullcontext
        self.budget = Budget[UUID]()
        self._queues = [asyncio.Lock() for _ in SIZE_CLASSES]
        self._parsing = [asyncio.Lock() for _ in SIZE_CLASSES]
        self._released = asyncio.Event()

    def try_to_add(self, job_id: UUID, size: int) -> bool:
        held = self.budget.held.get(job_id, 0)
        if granted := bool(held) or self._is_free(size):
            self.budget.hold(job_id, held + size)
            self._released.set()  # it may have moved to another class
        return granted

    async def reserve(self, job_id: UUID, size: int) -> None:
        """Wait, first come first served, until there is room for all of a job's steps."""
        if self.try_to_add(job_id, max(size - self.budget.held.get(job_id, 0), 0)):
            return
        async with self.while_waiting(job_id), self._queues[size_class(size)]:
            while not self.budget.has_room(size):
                self._released.clear()
                await self._released.wait()
            self.budget.hold(job_id, size)

    def release(self, job_id: UUID) -> None:
        self.budget.release(job_id)
        self._released.set()

    async def pace(self, size: int) -> None:
        """Call just before a run gets its steps. Parsing blocks the loop, so other jobs need time in between."""
        if index := size_class(size):
            loop, parsing = asyncio.get_running_loop(), self._parsing[index]
            await parsing.acquire()
            loop.call_soon(loop.call_later, size / PACE, parsing.release)  # the pause begins after the parsing

    def _is_free(self, size: int) -> bool:
        return self.budget.has_room(size) and not self._queues[size_class(size)].locked()
