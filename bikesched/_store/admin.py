"""What operators ask of the store: reads, and actions on all the jobs that match a filter, a batch at a time."""

from __future__ import annotations

import asyncio
import json
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal
from uuid import UUID, uuid4

import asyncpg

from bikesched._base.errors import DatabaseError
from bikesched._store.jobs import JobStore
from bikesched._store.pool import LONGEST_PAUSE

Action = Literal["retry", "cancel", "run_now", "delete"]

logger = logging.getLogger("bikesched")

FOUND_AT_ONCE = 10_000
LOCKED_AT_ONCE = 1_000
UNWINDING_PATIENCE = 5.0


def filter_json(filters: Mapping[str, Any]) -> str:
    """Checked filters as the JSON of a `bikesched_filter`."""
    fields = {**filters, "ids": filters.get("id"), "states": filters.get("state"), "id": None}
    with suppress(ValueError):
        fields["search_id"] = UUID(filters.get("search", ""))
    return json.dumps(fields, default=str)


async def read(store: JobStore, function: str, *arguments: object) -> list[asyncpg.Record]:
    """The rows of a SQL function that changes nothing."""
    return await store.run(lambda session: session.call(function, *arguments))


@dataclass(slots=True)
class Sweep:
    """One operator's call. It goes oldest first, so parents come before their children and retries keep their order."""

    store: JobStore
    action: Action
    filter: Mapping[str, Any]
    began: datetime
    actor: str
    reason: str | None
    compensate: bool
    _id: UUID = field(default_factory=uuid4)
    _done: int = 0
    _busy: list[UUID] = field(default_factory=list)
    _unwinding: list[UUID] = field(default_factory=list)
    _spared: list[UUID] = field(default_factory=list)

    async def run(self, patience: float) -> int:
        """Returns how many jobs it changed. `patience` is for jobs that another transaction holds."""
        past_time = past_id = None
        while True:
            [[past_time, past_id, ids]] = await read(
                self.store, "find", filter_json(self.filter), False, FOUND_AT_ONCE, past_time, past_id
            )
            await self._act(ids, LOCKED_AT_ONCE)
            if past_time is None:
                break
        await self._finish_the_rest(patience)
        await self._delete_orphans(patience)
        return self._done

    async def _act(self, ids: list[UUID], batch: int) -> None:
        rest = filter_json({**self.filter, "id": None})  # a long list of ids is not sent with every batch
        call = ("id" in self.filter, self._id, self.began, self.actor, self.reason, self.compensate)
        for start in range(0, len(ids), batch):
            [row] = await self.store.change("act", self.action, rest, ids[start : start + batch], *call)
            self._done += row["done"]
            self._busy += row["busy"]
            self._unwinding += row["unwinding"]
            self._spared += row["spared"]

    async def _finish_the_rest(self, patience: float) -> None:
        started, pause = time.monotonic(), 0.01
        while self._busy or (self._unwinding and time.monotonic() - started < UNWINDING_PATIENCE):
            if self._busy and time.monotonic() - started > patience:
                raise DatabaseError(
                    f"{self.action} changed {self._done:,} jobs, but not {len(self._busy):,} more that another "
                    f"transaction keeps locked, such as {self._busy[0]}"
                )
            await asyncio.sleep(pause)
            pause = min(pause * 2, LONGEST_PAUSE)
            busy, unwinding, self._busy, self._unwinding = self._busy, self._unwinding, [], []
            # Ever smaller batches, since one locked child holds up its parent's whole batch.
            await self._act(busy, min(len(busy) // 10 + 1, LOCKED_AT_ONCE))
            await self._act(unwinding, LOCKED_AT_ONCE)
        if self._unwinding:
            logger.warning(
                "%d jobs, such as %s, were cancelled but not deleted, as they are still being stopped or undone",
                len(self._unwinding),
                self._unwinding[0],
            )
            self._unwinding = []

    async def _delete_orphans(self, patience: float) -> None:
        """A child was spared for its parent's sake, and this call may since have deleted that parent."""
        done_before = 0
        while self._spared and self._done > done_before:
            done_before, spared, self._spared = self._done, self._spared, []
            await self._act(spared, LOCKED_AT_ONCE)
            await self._finish_the_rest(patience)
