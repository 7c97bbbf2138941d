"""Reading the payload of a large event once for all the steps of a node that took it."""

from __future__ import annotations

import asyncio
from uuid import UUID

from bikesched._store.session import Session

MAX_KEPT = 32 * 2**20  # characters
KEEP_FOR = 10.0  # seconds after its last use


class EventPayloads:
    def __init__(self) -> None:
        self._kept: dict[UUID, tuple[str, asyncio.TimerHandle]] = {}  # the least recently used first

    def kept(self, event_id: UUID) -> str | None:
        if (payload := self._forget(event_id)) is not None:
            self._keep(event_id, payload)
        return payload

    async def read(self, event_id: UUID, session: Session) -> str | None:
        payload: str | None = await session.value("event_payload", event_id)
        if payload is not None:
            while sum(len(text) for text, _ in self._kept.values()) > MAX_KEPT:
                self._forget(next(iter(self._kept)))
            self._keep(event_id, payload)
        return payload

    def _keep(self, event_id: UUID, payload: str) -> None:
        self._kept[event_id] = payload, asyncio.get_running_loop().call_later(KEEP_FOR, self._forget, event_id)

    def _forget(self, event_id: UUID) -> str | None:
        if event_id not in self._kept:
            return None
        payload, timer = self._kept.pop(event_id)
        timer.cancel()
        return payload
