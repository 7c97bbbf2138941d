"""Replay checking: restart a handler after every step, and see that it comes back the same way."""

from __future__ import annotations

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from typing import Any
from uuid import UUID

from bikesched import BikeschedError, Job
from bikesched.testing._errors import ReplayError
from bikesched.testing._seam import RunView
from bikesched.testing._snapshot import Snapshot

STEPS = (
    *("step", "transaction", "poll", "sleep", "now", "wait_for_event", "wait_for_any"),
    *("publish", "drop_compensations", "call", "spawn", "map"),
)
# Not durations: a deadline is fixed when first reached, so a replay may compute another.
COMPARED = ("args", "event", "events", "key", "job", "payload", "payloads")
BRANCH_PATIENCE = 1.0  # seconds for other branches to come to their recorded steps
ADVICE = "Whatever can differ between runs (clocks, randomness, I/O, job.attempt) belongs inside a step"

_checker: ContextVar[ReplayChecker] = ContextVar("checker")


class ReplayChecker:
    def __init__(self) -> None:
        self._arguments: dict[tuple[UUID, str], dict[str, Snapshot]] = {}

    async def around(self, job: Job[Any, Any], call_next: Callable[[], Awaitable[object]]) -> object:
        run = RunView(job)
        if run.unwinding:
            return await call_next()
        _checker.set(self)
        job.__class__ = _CheckedJob  # middleware cannot hand the handler another object
        result = await call_next()
        await _refuse_skips(run, "returned")
        return result

    async def step(
        self, job: Job[Any, Any], name: str, arguments: dict[str, object], perform: Callable[[], Awaitable[object]]
    ) -> object:
        run, earlier = RunView(job), self._arguments.get((job.id, name))
        if not run.is_recorded(name):
            await _refuse_skips(run, f"went on to the new step {name!r}")
        if earlier is None or not run.is_recorded(name) or run.was_retried:
            self._arguments[job.id, name] = {label: Snapshot(value) for label, value in arguments.items()}
        else:
            for label, snapshot in earlier.items():
                if difference := snapshot.difference(arguments.get(label), label):
                    run.fail(ReplayError(f"a replay passed step {name!r} other arguments: {difference}. {ADVICE}"))
        if run.is_settled(name):
            return await perform()
        try:
            await perform()
        except BikeschedError:
            if not run.is_settled(name):
                raise
        return await run.restart()


async def _refuse_skips(run: RunView, what_it_did: str) -> None:
    if not run.unreached or run.was_retried:
        return
    with run.kept_awake():
        limit = time.monotonic() + BRANCH_PATIENCE
        while run.unreached and time.monotonic() < limit:
            await asyncio.sleep(0.001)
    if skipped := ", ".join(map(repr, run.unreached[:5])):
        run.fail(ReplayError(f"a replay skipped the recorded step {skipped} and {what_it_did}. {ADVICE}"))


def _checked(method: Callable[..., Awaitable[object]]) -> Callable[..., Awaitable[object]]:
    signature = inspect.signature(method)

    async def checked(job: Job[Any, Any], /, *args: object, **options: object) -> object:
        given = signature.bind(job, *args, **options).arguments
        perform = partial(method, job, *args, **options)
        if not isinstance(given["name"], str):  # the method says what is wrong
            return await perform()
        arguments = {name: given.get(name) for name in COMPARED}
        if isinstance(fn := given.get("fn", given.get("check")), partial):
            arguments |= {"partial.args": fn.args, "partial.keywords": fn.keywords}
        return await _checker.get().step(job, given["name"], arguments, perform)

    return checked


_CheckedJob = type("Job", (Job,), {"__slots__": (), **{name: _checked(getattr(Job, name)) for name in STEPS}})
