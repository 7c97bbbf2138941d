"""Replay checking: restart a handler after every step, and see that it comes back the same way."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any
from uuid import UUID

from bikesched import Job
from bikesched._run.view import RunView
from bikesched.testing._errors import ReplayError
from bikesched.testing._snapshot import Snapshot

BRANCH_TIMEOUT = 1.0  # seconds for other branches to come to their recorded steps
ADVICE = "Whatever can differ between runs (clocks, randomness, I/O, job.attempt) belongs inside a step"


class ReplayChecker:
    def __init__(self) -> None:
        self._inputs: dict[UUID, dict[str, dict[str, Snapshot]]] = {}  # by job, step and argument

    async def around(self, job: Job[Any, Any], call_next: Callable[[], Awaitable[object]]) -> object:
        run = RunView(job)
        if run.unwinding:
            return await call_next()
        run.follow(_CheckedRun(run, self._inputs.setdefault(job.id, {})))
        result = await call_next()
        await _refuse_skips(run, "returned")
        return result


class _CheckedRun:
    """The `StepHook` of one run. `inputs` holds what the job's earlier runs passed to each step."""

    def __init__(self, run: RunView, inputs: dict[str, dict[str, Snapshot]]) -> None:
        self._run = run
        self._inputs = inputs
        self._unsettled: set[str] = set()  # the handler's steps that had no outcome when this run called them

    def called(self, name: str, inputs: Mapping[str, object]) -> None:
        run, earlier, given = self._run, self._inputs.get(name), dict(inputs)
        if isinstance(fn := given.pop("fn", None), partial):
            given |= {"partial.args": fn.args, "partial.keywords": fn.keywords}
        if earlier is None or not run.is_recorded(name) or run.was_retried:
            self._inputs[name] = {label: Snapshot(value) for label, value in given.items()}
        else:
            for label, snapshot in earlier.items():
                if difference := snapshot.difference(given.get(label), label):
                    run.fail(ReplayError(f"a replay passed step {name!r} other arguments: {difference}. {ADVICE}"))
        if not run.is_settled(name):
            self._unsettled.add(name)

    async def before(self, name: str) -> None:
        if name in self._unsettled and not self._run.is_recorded(name):
            await _refuse_skips(self._run, f"went on to the new step {name!r}")

    async def after(self, name: str) -> None:
        if name in self._unsettled:
            await self._run.restart()


async def _refuse_skips(run: RunView, what_it_did: str) -> None:
    if not run.unreached or run.was_retried:
        return
    with run.kept_awake():
        limit = time.monotonic() + BRANCH_TIMEOUT
        while run.unreached and time.monotonic() < limit:
            await asyncio.sleep(0.001)
    if skipped := ", ".join(map(repr, run.unreached[:5])):
        run.fail(ReplayError(f"a replay skipped the recorded step {skipped} and {what_it_did}. {ADVICE}"))
