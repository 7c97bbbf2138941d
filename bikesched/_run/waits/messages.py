"""Waiting for a message, and sending one from a job."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

from bikesched._base.errors import WaitTimeout
from bikesched._model.info import StepKind
from bikesched._model.mailboxes import NewMessage, address_of, new_message
from bikesched._run.arguments import checked
from bikesched._run.mark import CUT_SHORT
from bikesched._run.outcome import Outcome
from bikesched._run.protocols import WaitContext
from bikesched._run.receivers import LINGER, wake
from bikesched._run.step import Step
from bikesched._run.waits.record import record_once
from bikesched._store.batcher import pause_after_skips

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
        self._revision = 0  # of the last write that began in this run
        self._has_turn = False
        self._lingering: asyncio.Future[None] | None = None
        self._handed_over = self._given_back = False

    async def wait(self, settled: str | None) -> Step:
        """Return the step once it has succeeded. `settled` is a result to record instead of waiting."""
        run = self._run
        run.node.receivers.add(self._addresses, self._announce)
        try:
            step = await run.journal.reach(self._name, self._kind)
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
        """Only once, and only where nothing but a message can happen meanwhile and no limit counts running jobs."""
        run, limits = self._run, self._run.handler.limits
        if self._lingering is not None or self._revision != 1 or not run.journal.took_message or run.branches.alive:
            return False
        if limits.concurrency or limits.slots or run.run_timeout or len(self._addresses) < len(self._detail["events"]):
            return False
        if run.claim["crashes"]:  # a suspect may have its node to itself
            return False
        until = self._detail.get("until")
        seconds = (
            self._detail.get("timeout", math.inf) if until is None else (until - datetime.now(UTC)).total_seconds()
        )
        return seconds > LINGER and run.outcome is None and run.node.receivers.may_linger(run.claimed)

    async def _linger(self) -> None:
        self._lingering = asyncio.get_running_loop().create_future()
        with self._run.branches.kept_awake():
            await self._run.node.receivers.linger(self._run.id, self._lingering)

    async def _take(self, step: Step) -> None:
        journal = self._run.journal
        await journal.receiving.acquire()
        self._run.branches.begin_write()  # so that the run does not end before a message is given back
        self._has_turn, self._announced = True, False
        step.state, step.order = "due", None  # so that the answer to an earlier check of the wait is ignored
        write = journal.next_revision(step, "waiting", detail=self._detail)
        self._revision = write.revision
        await journal.write(step, write)
        if step.result is None:
            self._end_turn()

    def _announce(self) -> None:
        self._announced = True
        if self._lingering is not None:
            wake(self._lingering)
        if self._run.outcome is None:
            self._run.branches.resume({self._name})

    def _hand_over(self, step: Step) -> None:
        step.before_delivery = None
        if self._has_turn and self._run.branches.leaving is not None:  # the handler could start no step with it
            self._interrupt()
        else:
            self._handed_over = True
            self._run.journal.took_message |= self._has_turn
            self._end_turn()

    def _end_turn(self) -> None:
        if self._has_turn:
            self._has_turn = False
            self._run.journal.receiving.release()
            self._run.branches.end_write()

    def _interrupt(self) -> None:
        """Record the wait as interrupted, which also gives back what it has taken."""
        journal = self._run.journal
        step = journal.steps.get(self._name)
        if step is None or self._handed_over or self._given_back or not self._must_be_recorded(step):
            return
        self._given_back = True
        # A write may still be under way. Whichever is stored first, the higher revision stays.
        write = journal.next_revision(step, "due", detail={**self._detail, "error": CUT_SHORT})
        stored = journal._write_late(step, write._replace(revision=max(step.revision, self._revision) + 1), None)
        stored.add_done_callback(lambda _: self._end_turn())

    def _must_be_recorded(self, step: Step) -> bool:
        run, mark = self._run, self._run.journal.mark
        if self._has_turn:
            return True
        if run.outcome is not None or not run.journal.writes:
            return False
        if step.state == "succeeded":
            # A run took it and then crashed. A branch gets no outcome without a number, so this one never got it.
            return step.order is None and run.branches.current > 0 and mark is not None and mark.interrupted
        return step.state in ("waiting", "due") and step.error is None and run.journal.past is None


async def send_once(
    run: WaitContext, name: str, mailbox: object, key: object, message: object, ttl: object, start: object
) -> UUID:
    def prepare() -> tuple[str, NewMessage]:
        with checked(name):
            new = new_message(run.node.builder, mailbox, key, message, None, ttl, start)
        return new.id, new

    return UUID(await record_once(run, name, "send", prepare))
