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
    def __init__(self, deployed: bool) -> None:
        """A handler that was `deployed` in mid-test may skip the steps that only an earlier version has called."""
        self._deployed = deployed
        self._inputs: dict[UUID, dict[str, dict[str, Snapshot]]] = {}  # by job, step and argument

    async def around(self, job: Job[Any, Any], call_next: Callable[[], Awaitable[object]]) -> object:
        run = RunView(job)
        if run.unwinding:
            return await call_next()
        run.follow(checked := _CheckedRun(run, self._inputs.setdefault(job.id, {}), self._deployed))
        result = await call_next()
        await checked.refuse_skips("returned")
        return result


class _CheckedRun:
    """The `StepHook` of one run. `inputs` holds what the job's earlier runs passed to each step."""

    def __init__(self, run: RunView, inputs: dict[str, dict[str, Snapshot]], deployed: bool) -> None:
        self._run = run
        self._deployed = deployed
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
            await self.refuse_skips(f"went on to the new step {name!r}")

    async def after(self, name: str) -> None:
        if name in self._unsettled:
            await self._run.restart()

    async def refuse_skips(self, what_it_did: str) -> None:
        run = self._run
        if not self._skipped() or run.was_retried:
            return
        with run.kept_awake():
            limit = time.monotonic() + BRANCH_TIMEOUT
            while self._skipped() and time.monotonic() < limit:
                await asyncio.sleep(0.001)
        if skipped := ", ".join(map(repr, self._skipped()[:5])):
            run.fail(ReplayError(f"a replay skipped the recorded step {skipped} and {what_it_did}. {ADVICE}"))

    def _skipped(self) -> list[str]:
        return [name for name in self._run.unreached if not self._deployed or name in self._inputs]
