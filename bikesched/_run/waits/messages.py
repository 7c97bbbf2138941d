"""Waiting for a message, and sending one from a job."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any
from uuid import UUID

from bikesched._base.errors import BikeschedError, WaitTimeout
from bikesched._model.info import StepKind, StepState
from bikesched._model.mailboxes import NewMessage, address_of, new_message
from bikesched._run.arguments import checked
from bikesched._run.branches import this_task
from bikesched._run.mark import CUT_SHORT
from bikesched._run.outcome import Outcome
from bikesched._run.protocols import WaitContext
from bikesched._run.receivers import LINGER, wake
from bikesched._run.step import Step
from bikesched._run.waits.record import record_once
from bikesched._store.batcher import pause_after_skips
from bikesched._store.mailboxes import confirm_take
from bikesched._store.steps import StepWrite, WriteResult

Source = tuple[str, str, str] | tuple[str, str, str, bool]  # a label, a name and a key, and True for a mailbox


class Receive:
    """One wait that has a mailbox among its sources.

    Each write of the wait takes a message, if there is one. A message that the handler does not get is given back.
    The receives of a run take turns, each from its write until its message is handed over or given back. Otherwise
    one could take a later message while another is about to give back an earlier one.
    """

    def __init__(self, run: WaitContext, name: str, kind: StepKind, sources: Sequence[Source], **limits: Any) -> None:
        self._run = run
        self._name = name
        self._kind = kind
        self._detail: dict[str, Any] = {"events": sources, **limits}
        self._addresses = {address_of(source[1], source[2]) for source in sources if len(source) == 4}
        self._announced = False  # a message has come since the last write began
        self._is_new = False  # this run is the first to reach the wait
        self._turn = ExitStack()  # what it holds during its turn
        self._has_turn = False
        self._writing: asyncio.Future[WriteResult] | None = None
        self._lingering: asyncio.Future[None] | None = None
        self._lingered = 0.0  # seconds
        self._handed_over = self._given_back = False

    async def wait(self, settled: str | None) -> Step:
        """Return the step once it has succeeded. `settled` is a result to record instead of waiting."""
        run = self._run
        run.node.receivers.add(self._addresses, self._announce)
        try:
            if self._may_be_undelivered():
                await self._begin_turn()
            step = await run.journal.reach(self._name, self._kind)
            if self._has_turn:
                self._turn.enter_context(run.branches.kept_awake())
            self._is_new = step.state == "new"
            if settled is not None:
                await run.journal.write(
                    step, run.journal.next_revision(step, "succeeded", settled, detail=self._detail)
                )
            await self._settle(step)
            if run.outcome is not None:
                await run.branches.refuse()
            step.before_delivery = self._hand_over
            await run.journal.deliver(step)
            if self._given_back:
                await run.branches.park(None)
        except BaseException:
            self._interrupt()
            raise
        finally:
            run.node.receivers.remove(self._addresses, self._announce)
            if not self._given_back:
                self._end_turn()
        if step.state == "timed_out":
            raise WaitTimeout(self._name)
        return step

    async def _settle(self, step: Step) -> None:
        branches, misses = self._run.branches, 0
        # If the next message comes soon, a single write both records the wait and takes it.
        if self._run.node.receivers.are_empty(self._addresses) and self._may_linger():
            await asyncio.sleep(0)  # a branch that was just started makes its first call
            if not (self._announced or branches.alive):
                await self._linger()
        while not step.settled:
            if step.state == "waiting" and not self._announced:
                await (self._linger() if self._may_linger() else branches.park(step.name))
            elif branches.leaving is not None or self._run.outcome is not None:
                await branches.park(None)
            elif self._run.node.stopping:
                await branches.leave(Outcome("released"))
            else:
                await self._take(step)
                if step.state == "due":  # a message is there, but is locked, too large for that batch or only just sent
                    with branches.kept_awake():
                        await asyncio.sleep(pause_after_skips(misses) if misses else 0)
                    misses += 1

    def _may_linger(self) -> bool:
        """Only for a moment in all, where nothing but a message can come and no limit counts running jobs."""
        run, limits = self._run, self._run.handler.limits
        if self._lingered >= LINGER / 2 or not self._is_new or not run.journal.took_message or run.branches.alive:
            return False
        if limits.concurrency or limits.slots or run.run_timeout or len(self._addresses) < len(self._detail["events"]):
            return False
        if run.claim["crashes"]:  # a suspect may have its node to itself
            return False
        until = self._detail.get("until")
        seconds = (
            self._detail.get("timeout", math.inf) if until is None else (until - datetime.now(UTC)).total_seconds()
        )
        return seconds > LINGER + self._lingered and run.outcome is None and run.node.receivers.may_linger(run.claimed)

    async def _linger(self) -> None:
        self._lingering, began = asyncio.get_running_loop().create_future(), time.monotonic()
        try:
            with self._run.branches.kept_awake():
                await self._run.node.receivers.linger(self._run.id, self._lingering)
        finally:
            self._lingered += time.monotonic() - began

    async def _take(self, step: Step) -> None:
        journal = self._run.journal
        await self._begin_turn()
        self._turn.enter_context(self._run.branches.kept_awake())  # the run must not end before a give-back
        self._announced = False
        step.state, step.order = "due", None  # so that the answer to an earlier check of the wait is ignored
        self._writing = journal.write_late(step, self._revision(step, "waiting"), None)
        answer = await asyncio.shield(self._writing)
        if answer is not None and answer["emptied"] and not self._announced:
            self._run.node.receivers.note_empty(self._addresses)
        if step.result is None:
            self._end_turn()

    def _revision(self, step: Step, state: StepState, **detail: object) -> StepWrite:
        """The first write fixes the wait's start and deadline, so it allows for the time before it."""
        if "timeout" in self._detail:
            detail["timeout"] = self._detail["timeout"] - self._lingered
        return self._run.journal.next_revision(step, state, None, self._lingered, self._detail | detail)

    def _announce(self) -> None:
        self._announced = True
        if self._lingering is not None:
            wake(self._lingering)
        if self._run.outcome is None:
            self._run.branches.resume({self._name})

    def _hand_over(self, step: Step) -> None:
        """If the run is about to end, the handler could start no step with the message, and so does not get it."""
        step.before_delivery, leaving = None, self._run.branches.leaving
        if self._has_turn and leaving is not None and (self._writing is not None or leaving.kind == "restarted"):
            self._interrupt()
        else:
            self._handed_over = True
            self._run.journal.took_message |= self._has_turn
            self._end_turn()
            if self._writing is None and self._may_be_doubted(step):
                self._confirm()

    def _may_be_doubted(self, step: Step) -> bool:
        """Whether this may be the last take of a run that crashed: see mailbox_doubts.sql."""
        journal = self._run.journal
        if journal.mark is None or not (journal.mark.interrupted or "set_by" in journal.mark.detail):
            return False
        return journal.writes and self._is_last_take(step, ("receive", self._kind))

    def _confirm(self) -> None:
        """In the background, since a cancel must not come between the hand-over and the handler."""
        run = self._run

        async def confirm() -> None:
            with suppress(BikeschedError):  # the message then stays in doubt, which loses nothing
                await run.node.database.for_engine.run(partial(confirm_take, job_id=run.id, step=self._name))

        run.branches.protect(confirm())

    def _may_be_undelivered(self) -> bool:
        """Whether a branch made the job's last take, in a run that then crashed and so could not give it back."""
        journal = self._run.journal
        if journal.mark is None or not journal.mark.interrupted or not journal.writes or this_task() is self._run.task:
            return False
        return (step := journal.steps.get(self._name)) is not None and self._is_last_take(step, ("receive",))

    def _is_last_take(self, step: Step, kinds: tuple[StepKind, ...]) -> bool:
        """Whether it has succeeded, and no later step of those kinds has."""
        later = (other for other in reversed(self._run.journal.steps.values()) if other.sequence > step.sequence)
        return step.state == "succeeded" and not any(
            other.kind in kinds and other.state == "succeeded" for other in later
        )

    async def _begin_turn(self) -> None:
        await self._run.journal.receiving.acquire()
        self._turn.callback(self._run.journal.receiving.release)
        self._has_turn = True

    def _end_turn(self) -> None:
        self._has_turn = False
        self._turn.close()

    def _interrupt(self) -> None:
        """Record the wait as interrupted, which also gives back what it has taken."""
        journal = self._run.journal
        step = journal.steps.get(self._name)
        if step is None or self._handed_over or self._given_back or not self._must_be_recorded(step):
            return
        self._given_back = True

        def record(_: object = None) -> None:
            stored = journal.write_late(step, self._revision(step, "due", error=CUT_SHORT), None)
            stored.add_done_callback(lambda _: self._end_turn())

        if self._has_turn and self._writing is not None:
            self._writing.add_done_callback(record)  # so that it follows the write, which may still be under way
        else:
            record()

    def _must_be_recorded(self, step: Step) -> bool:
        run = self._run
        if self._has_turn:
            # In a replay, only the handler's own cancel shows that the earlier run did not get the message either.
            by_handler = run.outcome is None or run.outcome.kind in ("succeeded", "restarted")
            return self._writing is not None or by_handler
        if run.outcome is not None or not run.journal.writes:
            return False
        if step.state == "new":
            return self._lingering is not None
        return step.state in ("waiting", "due") and step.error is None and run.journal.past is None


async def send_once(
    run: WaitContext, name: str, mailbox: object, key: object, message: object, ttl: object, start: object
) -> UUID:
    def prepare() -> tuple[str, NewMessage]:
        with checked(name):
            new = new_message(run.node.builder, mailbox, key, message, None, ttl, start)
        return new.id, new

    return UUID(await record_once(run, name, "send", prepare))
