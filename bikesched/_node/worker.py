"""The half of a node that runs jobs: its services, what wakes each, and the order in which they start and stop."""

from __future__ import annotations

import asyncio
import json
import logging
import time
from collections.abc import Callable
from uuid import UUID

from bikesched._base.arguments import seconds
from bikesched._base.errors import BikeschedError
from bikesched._model.limits import Rate
from bikesched._model.settings import Settings
from bikesched._node.dispatch import Dispatcher
from bikesched._node.heartbeat import Heartbeat
from bikesched._node.matcher import Matcher
from bikesched._node.recovery import Recovery
from bikesched._node.recurrences import Recurrences
from bikesched._node.reports import Reports
from bikesched._node.retention import Retention
from bikesched._node.service import Service
from bikesched._node.timers import Timers
from bikesched._run.node_context import NodeContext
from bikesched._run.registry import Handler
from bikesched._store.pool import FOREVER

logger = logging.getLogger("bikesched")

FAST_POLL = 0.25
DECLARING_PATIENCE = 1.0  # seconds that start() waits for a recurrence that somebody holds, and then between tries
LAST_WORDS = 2.0  # seconds, each for cancelled handlers to end and for the database to hear that the node is gone


def poll_interval(settings: Settings, hearing: bool) -> float:
    return settings.poll_interval if hearing else min(settings.poll_interval, FAST_POLL)


class Worker(Service):
    """Its own work is the poll, which finds whatever a notification should have told."""

    def __init__(self, context: NodeContext, settings: Settings, node_id: UUID, hearing: Callable[[], bool]) -> None:
        super().__init__()
        self._context = context
        self._settings = settings
        self._node_id = node_id
        self._hearing = hearing
        self._pool = pool = context.database.for_engine
        self._declared: set[str] = set()
        reports = Reports(context)
        self.heartbeat = Heartbeat(context, settings, node_id, reports.totals)
        self.dispatcher = Dispatcher(context, settings, node_id, self.heartbeat, reports)
        self.matcher = Matcher(pool, self.after_write)
        self.timers = Timers(pool, self.after_write)
        self.recovery = Recovery(pool, node_id, self.heartbeat, self.dispatcher, self.after_write)
        self.retention = Retention(pool, settings)
        self.recurrences = Recurrences(context, node_id, settings.history, self.after_write)
        self.services: list[Service] = [
            self,
            self.matcher,
            self.timers,
            self.recovery,
            self.retention,
            self.recurrences,
        ]
        self.heartbeat.on_beat = self._on_beat
        self.heartbeat.on_lapse = self.dispatcher.slots.hand_back_all
        self.dispatcher.after_doubt = self.recovery.doubt

    async def start(self) -> None:
        """Raises if the database will not have this node. Nothing is claimed before its last step, the poll."""
        deadline = time.monotonic() + self._settings.statement_timeout
        await self._declare_handlers(deadline)
        # What piled up while no node ran comes before the first claim: a job may have a newer payload waiting,
        # and one whose time has come may be the most urgent.
        await self._pool.run(lambda session: session.call("process_inbox"), deadline)
        await self._pool.run(lambda session: session.call("promote_timers"), deadline)
        await self.heartbeat.start()
        await self.recurrences.declare(deadline, DECLARING_PATIENCE)
        await self._poll(deadline)
        self.wake()
        self.timers.wake()
        self.recurrences.wake()
        self.recovery.wake()
        self.retention.wake(1)

    async def drain(self) -> None:
        self._context.stopping = True
        self.dispatcher.slots.hand_back_waiting()
        if not await self.dispatcher.drained(self._settings.shutdown_timeout):
            self.dispatcher.slots.hand_back_all()
            if not await self.dispatcher.drained(LAST_WORDS):
                self.dispatcher.slots.abandon_all()
                await self.dispatcher.drained(LAST_WORDS / 2)

    async def leave(self) -> None:
        self._context.stopping = True
        self.dispatcher.close()
        await self.heartbeat.stop()
        self.recovery.expect_death(None)
        try:
            async with asyncio.timeout(LAST_WORDS):
                await self._pool.run(lambda session: session.call("leave", self._node_id))
        except (TimeoutError, BikeschedError):
            logger.warning("stopped out of the database's reach; others take this node's jobs after node_timeout")

    def hear(self, word: str, arguments: list[str]) -> None:
        dispatcher = self.dispatcher
        match word, arguments:
            case "lane", [lane, place]:
                if dispatcher.lanes.hear(lane, bytes.fromhex(place)):
                    dispatcher.wake()
            case "inbox", _:
                self.matcher.wake()
            case "timer", [after]:
                self.timers.wake(float(after))
            case "recurrence", [after]:
                self.recurrences.wake(float(after))
            case "room", names:
                dispatcher.lanes.release(names)
                dispatcher.wake()
            case "cancel", [job_id]:
                dispatcher.cancel(UUID(job_id))
            case "poll", _:  # a pause or a limit has changed
                dispatcher.slots.hand_back_waiting()
                self.wake()

    def after_write(self) -> None:
        """A node that hears nothing must look for itself at what its own writes have set off."""
        if not self._hearing():
            self.wake(0.002)

    async def work(self) -> float:
        await self._declare_handlers()
        await self._declare_recurrences()
        await self._poll()
        return poll_interval(self._settings, self._hearing())

    async def _poll(self, deadline: float = FOREVER) -> None:
        dispatcher, recurrences = self.dispatcher, self.recurrences
        running = dict(dispatcher.runs)
        [found] = await self._pool.run(
            lambda session: session.fetch("poll", list(running), recurrences.declared, list(recurrences.skipped)),
            deadline,
        )
        dispatcher.surveyed(found["lanes"], found["cursors"])
        for job_id in found["cancelled"]:
            running[job_id].cancel()
        if found["inbox"]:
            self.matcher.wake()
        if found["next_timer"] is not None:
            self.timers.wake(found["next_timer"])
        if found["next_tick"] is not None:
            recurrences.wake(found["next_tick"])

    def _on_beat(self, next_death: float) -> None:
        self.recovery.expect_death(next_death)
        self.dispatcher.wake()  # in case the lease had lapsed

    async def _declare_handlers(self, deadline: float = FOREVER) -> None:
        if new := [handler for name, handler in self._context.handlers.items() if name not in self._declared]:
            declared = json.dumps([_declaration(handler) for handler in new], ensure_ascii=False)
            await self._pool.run(lambda session: session.call("declare_handlers", declared), deadline)
            self._declared.update(handler.job.name for handler in new)

    async def _declare_recurrences(self) -> None:
        try:
            if not await self.recurrences.declare():
                self.wake(DECLARING_PATIENCE)
        except Exception:  # the poll must go on
            logger.exception("cannot store the recurrence of a handler that was added after start()")


def _declaration(handler: Handler) -> dict[str, object]:
    """A row of bikesched_handlers."""

    def rate(prefix: str, given: Rate | None) -> dict[str, object]:
        return {f"{prefix}_count": given.count, f"{prefix}_per": seconds(given.per, "per")} if given else {}

    job, limits = handler.job, handler.limits
    return {
        "name": job.name, "queue": job.queue, "priority": job.priority, "concurrency": limits.concurrency,
        "group_concurrency": limits.group_concurrency,
        **rate("rate", limits.rate), **rate("group_rate", limits.group_rate),
    }  # fmt: skip
