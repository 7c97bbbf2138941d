"""What a node's steps take from limits and give back. One statement goes at a time, so all stays in order."""

from __future__ import annotations

import asyncio
import contextvars
import time
from datetime import datetime
from itertools import count
from uuid import UUID

from bikesched._base.arguments import MAX_INT
from bikesched._base.retries import Retries
from bikesched._base.tasks import spawn
from bikesched._model.shared_limits import Declaration, Limit, Need, need_of
from bikesched._store.limit_batches import (
    Asker,
    Batch,
    Charge,
    Grant,
    Places,
    Refusal,
    Request,
    Statement,
    declared_json,
)
from bikesched._store.pool import KeyBusy, Pool
from bikesched._store.session import Session

MAX_REQUESTS = 200  # in one statement, which holds its limits' locks
SERVED_AT_ONCE = 200
LOCKED_PAUSE = 1.0  # seconds until what met a locked row is tried again
REPORT_LOCK_AFTER = 5.0  # seconds


class LimitStore:
    """Its calls have no deadline: in an outage, a run waits until it is stopped."""

    def __init__(self, pool: Pool, node_id: UUID, node_timeout: float) -> None:
        self._pool = pool
        self._node_id = node_id
        self._node_timeout = node_timeout
        self._loop = asyncio.get_running_loop()
        self._numbers = count(1)
        self._held: set[int] = set()  # the numbers of the requests that hold places
        self._next: Batch | None = None
        self._sender: asyncio.Task[None] | None = None
        self._closed = False
        self._locked: dict[str, tuple[float, float]] = {}  # by limit: when its requests first and last met a lock

    @property
    def problem(self) -> str | None:
        """A sentence if steps keep being put off because a limit is locked. Safe to call from any thread."""
        now = time.monotonic()
        for name, (first, last) in self._locked.copy().items():
            if last - first >= REPORT_LOCK_AFTER > now - last:
                return (
                    f"steps have waited {last - first:.0f} s for limit {name!r}, which another transaction has locked"
                )
        return None

    def request(self, asker: Asker | None, needs: list[Need]) -> asyncio.Future[Grant | Refusal]:
        """All of the needs or none. If the future is cancelled, what it would have been given is given back."""
        request = Request(next(self._numbers), asker, needs, self._loop.create_future())
        self._batch().requests.append(request)
        return request.answer

    async def adapt(self, needs: list[Need]) -> list[Need]:
        """The same costs under the limits in force, of which one has gained or lost a rate or a concurrency."""
        names = [need.limit.name for need in needs]
        rows = await self._pool.run(lambda session: session.call("limits_in_force", names))
        in_force = {
            row["name"]: Declaration(row["name"], row["rate_count"], row["rate_per"], row["concurrency"])
            for row in rows
        }
        return [
            need_of(need.limit, need.amount, in_force.get(need.limit.name, need.limit._declaration)) for need in needs
        ]

    async def fits_elsewhere(self, need: Need) -> bool:
        """Whether another node's declaration of the limit has room for it."""
        arguments = self._node_id, need.limit.name, need.amount
        return bool(await self._pool.run(lambda session: session.value("fits_elsewhere", *arguments)))

    def give_back(self, grant: Grant) -> None:
        """Undo a grant that was not used."""
        for charge in grant.charges:
            charge.amount = 0
            self.amend(charge)
        if grant.places is not None:
            grant.places.count = 0
            self.free(grant.places)

    def amend(self, charge: Charge) -> asyncio.Future[None]:
        """Like the methods below, it returns a future that all of a batch share: it must not be cancelled."""
        (batch := self._batch()).charges.add(charge)
        return batch.stored

    def free(self, places: Places) -> asyncio.Future[None]:
        (batch := self._batch()).places.add(places)
        return batch.stored

    def overdraw(self, limit: Limit, amount: int) -> asyncio.Future[None]:
        batch = self._batch()
        batch.overdrafts[limit] = min(batch.overdrafts.get(limit, 0) + amount, MAX_INT)
        return batch.stored

    def pause(self, limit: Limit, until: float | datetime) -> asyncio.Future[None]:
        (batch := self._batch()).pauses.append((limit, until))
        return batch.stored

    async def close(self, timeout: float) -> None:
        """Send what is left, for at most that long."""
        self._closed = True
        if (sender := self._sender) is not None:
            await asyncio.wait([sender], timeout=timeout)
            sender.cancel()
            await asyncio.wait([sender])

    def _batch(self) -> Batch:
        if self._next is None:
            self._next = Batch(self._loop.create_future())
            if self._sender is None and not self._closed:
                self._sender = spawn(self._keep_sending(), contextvars.Context())
        return self._next

    async def _keep_sending(self) -> None:
        try:
            while (batch := self._next) is not None:
                self._next = None
                if later := batch.requests[MAX_REQUESTS:]:
                    del batch.requests[MAX_REQUESTS:]
                    self._batch().requests = later
                if not await self._send(batch):
                    for part in batch.parts():
                        if not await self._send(part):
                            self._put_off(part)
                batch.stored.set_result(None)
                await asyncio.sleep(0)  # so that what the woken steps do at once goes in the next batch
        finally:
            self._sender = None

    def _put_off(self, part: Batch) -> None:
        """A locked row must hold up neither the node's other limits nor its slots, so no run waits for this part."""
        now = time.monotonic()
        for request in part.requests:
            self._answer(request, Refusal("locked", LOCKED_PAUSE), 0)
            for need in request.needs:
                first, last = self._locked.get(need.limit.name, (now, now))
                self._locked[need.limit.name] = first if now - last < REPORT_LOCK_AFTER else now, now
        self._loop.call_later(LOCKED_PAUSE, self._send_again, part)

    def _send_again(self, part: Batch) -> None:
        for places in part.places:
            self.free(places)
        for charge in part.charges:
            self.amend(charge)
        for limit, amount in part.overdrafts.items():
            self.overdraw(limit, amount)
        for pause in part.pauses:
            self.pause(*pause)
        if part.audit:
            self._audit()
        if part.resent:
            self._batch().resent = True

    async def _send(self, batch: Batch) -> bool:
        """False if it met a locked row, and so did nothing."""
        statement, sent_at = Statement(batch, self._numbers), time.monotonic()

        async def send(session: Session) -> dict[int, Refusal | list[datetime | None]]:
            batch.resent |= session.resent
            session.gives_way = True
            if batch.audit:
                newest, held = next(self._numbers), list(self._held)
                await session.checking_clock().call("free_lost_places", self._node_id, newest, held)
            arguments = statement.arguments(batch.resent)
            rows = await session.checking_clock().call("use_limits", self._node_id, *arguments)
            granted = {row["holder"]: row["times"] or [] for row in rows if row["verdict"] == "granted"}
            return {row["holder"]: Refusal(row["verdict"], row["seconds"]) for row in rows} | granted

        answers: dict[int, Refusal | list[datetime | None]] | None
        with Retries(self._pool.failing, "take from limits", 0.1, 2) as retries:
            while True:
                try:
                    answers = await self._pool.run(send)
                    break
                except KeyBusy:
                    answers = None
                    break
                except Exception as error:
                    batch.resent = True
                    await retries.wait_after(error)
        if batch.resent:  # the try that got no answer may yet be carried out
            self._loop.call_later(self._node_timeout, self._audit)
        if answers is None:
            for charge, _, number in statement.amended:
                charge.late |= number is not None
            return False
        self._held -= statement.freed
        for charge, amount, number in statement.amended:
            charge.stored = amount
            if number is not None and isinstance(times := answers[number], list):
                [charge.at] = times
        for request in statement.requests:
            self._answer(request, answers[request.number], sent_at)
        return True

    def _audit(self) -> None:
        self._batch().audit = True

    def _answer(self, request: Request, answer: Refusal | list[datetime | None], sent_at: float) -> None:
        result = answer if isinstance(answer, Refusal) else self._grant(request, answer, sent_at)
        if not request.answer.done():
            request.answer.set_result(result)
        elif isinstance(result, Grant):
            self.give_back(result)

    def _grant(self, request: Request, times: list[datetime | None], sent_at: float) -> Grant:
        needs, places = request.needs, None
        if holding := [need for need in needs if need.places]:
            self._held.add(request.number)
            places = Places(request.number, [need.limit for need in holding], holding[0].places)
        charges = [
            Charge(need.limit, need.cost, need.cost, at, need.window)
            for need, at in zip(needs, times, strict=True)
            if at
        ]
        return Grant(charges, places, sent_at)


async def declare_limits(session: Session, node_id: UUID, declarations: list[Declaration]) -> None:
    """Store what a starting node declares, so that it binds older nodes and the steps that wait."""
    await session.call("declare_limits", node_id, declared_json(declarations), True)


async def serve_limits(session: Session, look_for_stuck: bool) -> float | None:
    """Wake a batch of the steps that limits now have room for. Returns the seconds until there may be more."""
    batch = session.batch_size(SERVED_AT_ONCE)
    seconds: float | None = await session.checking_clock().value("serve_limits", batch, look_for_stuck)
    return seconds


async def count_retry_after(
    session: Session, job_id: UUID, step: str, attempt: int, progress: int, first: bool, after: float | datetime
) -> tuple[float, bool]:
    """Returns the seconds to wait, and whether this uses an attempt. See `bikesched_count_retry_after`."""
    until, delay = (after, None) if isinstance(after, datetime) else (None, after)
    [row] = await session.call("count_retry_after", job_id, step, attempt, progress, first, until, delay)
    return row["delay"], row["uses_attempt"]
