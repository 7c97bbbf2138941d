"""Setting, changing and reading recurrences."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cache
from typing import Literal, TypeVar
from uuid import UUID

from pydantic import TypeAdapter

from bikesched._codec.concealing import Concealer
from bikesched._model.audit import Call
from bikesched._model.recurring import NewRecurrence, RecurringInfo, upcoming
from bikesched._recurrence.ticks import next_due
from bikesched._store.batcher import Batcher
from bikesched._store.callers import Callers
from bikesched._store.held import when_free
from bikesched._store.pool import Pool
from bikesched._store.session import Session

T = TypeVar("T")

Action = Literal["pause", "resume", "run_now", "delete"]


class RecurrenceStore:
    def __init__(
        self, pool: Pool, callers: Callers, timeout: float, after_write: Callable[[], None], texts: Concealer
    ) -> None:
        self._texts = texts
        self._after_write = after_write
        self._loop = asyncio.get_running_loop()
        self._pool = pool
        self._callers = callers
        self._timeout = timeout
        # One batch at a time, so that of two calls for one id the later wins.
        self._definitions = Batcher(pool, set_recurrences, timeout, width=1)

    async def close(self, timeout: float) -> None:
        await self._definitions.close(timeout)

    async def set(self, new: NewRecurrence, connection: object) -> None:
        if connection is not None:
            await set_recurrences(await self._callers.session(connection), [new])
        else:
            await when_free(lambda: self._definitions.submit(new, len(new.payload)), self._timeout)
        self._loop.call_soon_threadsafe(self._after_write)  # with a blocking connection, this is the caller's thread

    async def control(self, recurrence_id: str, action: Action, call: Call) -> bool:
        arguments = recurrence_id, action, *call
        found = await when_free(
            lambda: self._run(lambda session: session.giving_way().value("control_recurrence", *arguments)),
            self._timeout,
        )
        self._after_write()
        return bool(found)

    async def page(self, least_id: str, name: str | None, limit: int) -> list[RecurringInfo]:
        rows = await self._run(lambda session: session.call("describe_recurrences", least_id, name, limit))
        return [_info(row["info"], row["rule"], row["remaining"], self._texts) for row in rows]

    def _run(self, operation: Callable[[Session], Awaitable[T]]) -> Awaitable[T]:
        return self._pool.run(operation, time.monotonic() + self._timeout)


async def set_recurrences(session: Session, batch: Sequence[NewRecurrence], node_id: UUID | None = None) -> list[None]:
    """Store the definitions. Pass `node_id` for recurrences that are declared on that node's handlers."""
    now = await session.value("now")
    rules = {new.timing.rule: new.timing.recurrence for new in batch}
    next_ats = {rule: next_due(recurrence, now) for rule, recurrence in rules.items()}
    rows = {new.id: new.row(next_ats[new.timing.rule]) for new in batch}
    if codecs := {new.id: (new.codec, new.payload) for new in batch if new.codec is not None}:
        for stored in await session.call("recurrence_payloads", list(codecs)):
            codec, payload = codecs[stored["id"]]
            if codec.is_up_to_date(stored["payload"], payload):
                rows[stored["id"]]["payload"] = stored["payload"]
    definitions = json.dumps(list(rows.values()), default=datetime.isoformat, ensure_ascii=False)
    await session.giving_way().call("set_recurrences", session.shared, definitions, node_id)
    return [None] * len(batch)


def _info(text: str, rule: str, remaining: int | None, texts: Concealer) -> RecurringInfo:
    info = _info_adapter().validate_json(text)
    return replace(info, upcoming=upcoming(info, rule, remaining), error=texts.reveal_reason(info.error))


@cache
def _info_adapter() -> TypeAdapter[RecurringInfo]:
    return TypeAdapter(RecurringInfo)
