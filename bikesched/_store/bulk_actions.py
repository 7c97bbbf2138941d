"""Retrying, cancelling, starting or deleting all the jobs that match a filter, a batch at a time."""

from __future__ import annotations

import logging
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import TypedDict, cast
from uuid import UUID

from bikesched._base.backoff import Backoff
from bikesched._base.errors import DatabaseError
from bikesched._model.admin import Action
from bikesched._model.audit import Call
from bikesched._store.admin import AdminStore, Filters, filter_json, to_json
from bikesched._store.jobs import JobStore
from bikesched._store.pool import LONGEST_PAUSE

logger = logging.getLogger("bikesched")

FOUND_AT_ONCE = 10_000
LOCKED_AT_ONCE = 1_000
UNWINDING_TIMEOUT = 5.0  # How many seconds a delete waits for cancelled jobs to stop and be undone.


class _BatchResult(TypedDict):
    done: int  # How many jobs the whole call has changed so far.
    refused: int  # How many refused a retry.
    busy: list[UUID]  # Locked by another transaction.
    unwinding: list[UUID]  # To be deleted once they, or their parents, have been undone.
    spared: list[UUID]  # Children that are kept because their parent may still need them.


@dataclass(slots=True)
class BulkAction:
    """One call of an admin action. It goes oldest first, so parents precede children and retries keep their order."""

    store: JobStore
    action: Action
    filters: Filters
    given: Filters  # The filters as the caller gave them, for the audit list.
    began: datetime
    call: Call
    reason: str | None
    compensate: bool
    retry_options: Mapping[str, object]
    refused: int = 0
    pending: int = 0  # How many jobs are left to be deleted once they have been undone.
    _done: int = 0
    _busy: list[UUID] = field(default_factory=list)
    _unwinding: list[UUID] = field(default_factory=list)
    _spared: list[UUID] = field(default_factory=list)

    async def run(self, lock_timeout: float, selected: AsyncIterator[list[UUID]] | None) -> int:
        """Acts on the `selected` jobs that still match, or with None on all that do. Returns how many it changed.

        It waits up to `lock_timeout` for jobs that another transaction locks.
        """
        async for ids in selected or self._matching():
            await self._act(ids, LOCKED_AT_ONCE)
        await self._retry_skipped(lock_timeout)
        await self._delete_orphans(lock_timeout)
        return self._done

    async def _matching(self) -> AsyncIterator[list[UUID]]:
        cursor = None
        while True:
            ids, cursor = await AdminStore(self.store).find_ids(self.filters, FOUND_AT_ONCE, cursor)
            yield ids
            if cursor is None:
                return

    async def _act(self, ids: list[UUID], batch_size: int) -> None:
        for start in range(0, len(ids), batch_size):
            result = await self._act_on_batch(ids[start : start + batch_size])
            self._done = max(self._done, result["done"])
            self.refused += result["refused"]
            self._busy += result["busy"]
            self._unwinding += result["unwinding"]
            self._spared += result["spared"]

    async def _act_on_batch(self, ids: list[UUID]) -> _BatchResult:
        # A long list of ids is not sent with every batch.
        filters = filter_json({**self.filters, "id": None}), to_json({**self.given, "id": None})
        reason = self.store.codecs.texts.conceal_reason(self.reason)
        how = *self.call, self.began, reason, self.compensate, to_json(self.retry_options)
        [row] = await self.store.write(lambda session: session.call("act", self.action, *filters, ids, *how))
        return cast(_BatchResult, row)

    async def _retry_skipped(self, lock_timeout: float) -> None:
        """Try again the jobs that were locked or still unwinding."""
        started, backoff = time.monotonic(), Backoff(0.01, LONGEST_PAUSE)
        while self._busy or (self._unwinding and time.monotonic() - started < UNWINDING_TIMEOUT):
            if self._busy and time.monotonic() - started > lock_timeout:
                raise DatabaseError(
                    f"{self.action} changed {self._done:,} jobs, but not {len(self._busy):,} more that another "
                    f"transaction keeps locked, such as {self._busy[0]}"
                )
            await backoff.sleep()
            busy, unwinding, self._busy, self._unwinding = self._busy, self._unwinding, [], []
            # Use smaller batches each time, since one locked child holds up its parent's whole batch.
            await self._act(busy, min(len(busy) // 10 + 1, LOCKED_AT_ONCE))
            await self._act(unwinding, LOCKED_AT_ONCE)
        if self._unwinding:
            logger.info(
                "%d jobs, such as %s, are still being stopped or undone, and will be deleted after that",
                len(self._unwinding),
                self._unwinding[0],
            )
            self.pending += len(self._unwinding)
            self._unwinding = []

    async def _delete_orphans(self, lock_timeout: float) -> None:
        """Try again the children that were kept for their parents, which this call may since have deleted."""
        spared: list[UUID] = []
        while self._spared and len(self._spared) != len(spared):
            spared, self._spared = self._spared, []
            await self._act(spared, LOCKED_AT_ONCE)
            await self._retry_skipped(lock_timeout)
