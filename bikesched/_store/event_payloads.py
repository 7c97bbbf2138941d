"""Reading the payload of a large event once for all the steps of a node that took it."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from typing import Any
from uuid import UUID

import asyncpg

from bikesched._store.session import Session

MAX_KEPT = 32 * 2**20  # characters
KEEP_FOR = 10.0  # seconds; the waiters of one event wake together


class EventPayloads:
    def __init__(self) -> None:
        self._kept: dict[UUID, str] = {}

    async def filled(self, session: Session, step: asyncpg.Record) -> Mapping[str, Any]:
        """The row of a step that has a `shared_event`, with that event's payload as its result."""
        event_id = step["shared_event"]
        if (payload := self._kept.get(event_id)) is None:
            payload = await session.value("event_payload", event_id)
            if payload is not None:
                while sum(map(len, self._kept.values())) > MAX_KEPT:
                    del self._kept[next(iter(self._kept))]
                self._kept[event_id] = payload
                asyncio.get_running_loop().call_later(KEEP_FOR, self._kept.pop, event_id, None)
        return {**dict(step.items()), "result": payload}
