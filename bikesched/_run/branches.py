"""Tracks the tasks of one run, and decides when the run may suspend.

A branch is a task that calls `job.*`, other than the handler's own.

A wait does not raise at once, which would cut short the steps of other branches. It parks its task. The run suspends
when nothing is in flight and no branch has called for a while; until then, parked waits are checked now and again.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, Protocol, TypeVar, cast

from bikesched._base.errors import Suspended
from bikesched._base.tasks import spawn
from bikesched._run.outcome import Outcome

T = TypeVar("T")
Task = asyncio.Task[Any]

LOOP_TURNS = 8  # enough for a task that was just created, even through a wrapper, to make its first call
LOOP_TURNS_WITH_BRANCHES = 40  # a busy loop may spend the quiet time in one turn, and nested groups need many
QUIET_WITH_BRANCHES = 0.05
QUIET_WITH_ACTIVE_BRANCH = 1.0
FIRST_CHECK, LAST_CHECK = 0.05, 2.0
MAX_REFUSALS = 100

this_task = cast("Callable[[], Task]", asyncio.current_task)  # for code that always runs in a task


class BranchOwner(Protocol):
    """What `Branches` needs of its run. `Run` documents the members."""

    task: asyncio.Task[None] | None
    outcome: Outcome | None

    def seal(self, outcome: Outcome) -> None: ...
    def when_quiet(self, awaiting: list[str]) -> None: ...
    def check_waits(self, names: list[str]) -> None: ...
    def wind_down(self) -> None: ...
    def abandon(self) -> None: ...


class Branches:
    def __init__(self, run: BranchOwner) -> None:
        self._run = run
        self._loop = asyncio.get_running_loop()
        self.interruptible: set[Task] = set()  # tasks that are inside a step's function
        self._protected: set[Task] = set()  # attempts of compensable steps, which a cancel lets finish
        self._awaiting_protected: set[Task] = set()
        self._writes = 0
        self._parked: dict[asyncio.Future[None], tuple[Task, str | None]] = {}
        self._known: dict[Task, int] = {}  # every branch so far, with its number
        self._active: set[Task] = set()  # the branches that are neither parked nor done
        self.leaving: Outcome | None = None  # the outcome to seal once the steps in flight have ended
        self.skips_quiet_time = False  # count loop turns only, so that the search for compensations is quick
        self.are_slow = False  # a few loop turns are not enough for a branch to act on an outcome
        self._quiet_timer: asyncio.Handle | None = None
        self._check_timer: asyncio.TimerHandle | None = None
        self._check_pause = FIRST_CHECK
        self._refusals = 0

    @property
    def busy(self) -> bool:
        return bool(self._writes or self.interruptible or self._protected)

    @property
    def protects(self) -> bool:
        """Whether a step is running that an interruption would let finish."""
        return bool(self._protected)

    @property
    def steps_in_flight(self) -> int:
        return len(self.interruptible) + len(self._protected)

    @property
    def runs_wanted_step(self) -> bool:
        """Whether a step is running whose caller has not been cancelled."""
        return any(not task.cancelling() for task in self.interruptible | self._awaiting_protected)

    @property
    def alive(self) -> bool:
        """Whether a branch has yet to end. It counts any parked task, so call it from one that is not parked."""
        return bool(self._active or self._parked)

    @property
    def parked_tasks(self) -> set[Task]:
        return {task for task, _ in self._parked.values()}

    @property
    def count(self) -> int:
        """How many branches there have been."""
        return len(self._known)

    @property
    def current(self) -> int:
        """The number of the calling branch, from 1 in the order of their first calls. The handler's own task has 0."""
        return self._known.get(this_task(), 0)

    def check_later(self) -> None:
        """Check the parked waits after a pause, and then start the count-down to suspension anew."""
        if self._check_timer is None:
            self._check_timer = self._loop.call_later(self._check_pause, self._check)

    def check_now(self) -> None:
        """Check the parked waits, and again soon, for one that was about to park."""
        if self._check_timer is not None:
            self._check_timer.cancel()
        self._check_pause = FIRST_CHECK / 2
        self._check()

    def note_call(self) -> None:
        """Register the task that makes a `job.*` call, and restart the count-down to suspension."""
        task = this_task()
        if task is not self._run.task and task not in self._known:
            self._known[task] = len(self._known) + 1
            self._active.add(task)
            task.add_done_callback(self._branch_ended)
        if self._parked:
            self._reset_count_down()

    async def perform(self, attempt: Coroutine[Any, Any, T], protected: bool) -> T:
        """Run a step's attempt, during which the run does not suspend."""
        if protected:
            task = self.protect(attempt)
            self._awaiting_protected.add(caller := this_task())
            try:
                await asyncio.wait([task])  # on Python 3.14, shield() logs the task's error if its caller was cancelled
            finally:
                self._awaiting_protected.discard(caller)
            return task.result()
        self.interruptible.add(own := this_task())
        try:
            return await attempt
        finally:
            self.interruptible.discard(own)
            self._step_ended()

    def protect(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task that a cancel lets finish. The run's outcome is reported only after it."""
        task = spawn(work)
        self._protected.add(task)
        task.add_done_callback(self._protected_ended)
        return task

    def begin_write(self) -> None:
        """Until `end_write`, the run neither suspends nor reports its outcome."""
        self._writes += 1

    def end_write(self) -> None:
        self._writes -= 1
        self._reset_count_down()

    @contextmanager
    def kept_awake(self) -> Iterator[None]:
        """The run does not suspend inside the block."""
        self.begin_write()
        try:
            yield
        finally:
            self.end_write()

    async def park(self, step: str | None, future: asyncio.Future[None] | None = None) -> None:
        """Wait until `resume` names the step. If the run is sealed first, this raises."""
        if self._run.outcome is not None:
            await self.refuse()
        future, task = future or self._loop.create_future(), this_task()
        self._parked[future] = task, step
        self._active.discard(task)
        self._reset_count_down()
        try:
            await future
        finally:
            self._parked.pop(future, None)
            del future  # its exception's traceback holds this frame, and that cycle would keep the run in memory
            if task in self._known:
                self._active.add(task)
            self._reset_count_down()

    def resume(self, steps: set[str]) -> None:
        for future, (_, step) in list(self._parked.items()):
            if step in steps and not future.done():
                del self._parked[future]
                future.set_result(None)

    async def leave(self, outcome: Outcome) -> NoReturn:
        """End the run as soon as the steps that are in flight have finished. No other step starts."""
        self.leaving = self.leaving or outcome
        while True:
            await self.park(None)

    async def refuse(self) -> NoReturn:
        """Raise in a `job.*` call that is made after the run was sealed."""
        self._refusals += 1
        if self._refusals > MAX_REFUSALS + 2 * len(self._known):  # the handler catches this in a loop
            self._run.abandon()
            await self._loop.create_future()
        await asyncio.sleep(0)
        raise Suspended if this_task() is self._run.task else asyncio.CancelledError

    def interrupt(self, signal: bool) -> None:
        """Stop every task but the caller's and the protected ones. With `signal`, a parked handler gets `Suspended`."""
        for timer in (self._quiet_timer, self._check_timer):
            if timer is not None:
                timer.cancel()
        root = self._run.task
        if root is None and not (self._known or self.interruptible):  # as when the handler has simply returned
            return
        tasks = self._known.keys() | self.interruptible
        for future, (task, _) in self._parked.items():
            if task is root and signal and not future.done():
                future.set_exception(Suspended())
                root = None
        for each in (root, *(tasks - {self._run.task})):
            if each is not None and each is not asyncio.current_task() and each not in self._protected:
                each.cancel()

    def unprotect(self) -> None:
        """Cancel the protected steps too."""
        for task in self._protected:
            task.cancel()
        self.interruptible |= self._protected
        self._protected.clear()

    def forget_interruptible(self) -> set[Task]:
        """Stop waiting for the tasks that are still running, and return them."""
        tasks, self.interruptible = self.interruptible | self._active, set()
        self._active = set()
        return {task for task in tasks if not task.done()}

    def _branch_ended(self, task: Task) -> None:
        self._active.discard(task)
        self._reset_count_down()

    def _protected_ended(self, task: Task) -> None:
        self._protected.discard(task)
        self.interruptible.discard(task)
        if not task.cancelled():
            task.exception()  # avoids asyncio's warning if the caller was cancelled and never retrieves it
        self._step_ended()

    def _step_ended(self) -> None:
        if self._check_timer is not None and self._check_pause > FIRST_CHECK:
            self.check_now()
        self._reset_count_down()

    def _reset_count_down(self) -> None:
        """After every change: start the count-down to suspension anew, or call it off."""
        if self._run.outcome is not None:
            self._run.wind_down()
            return
        if self._quiet_timer is not None:
            self._quiet_timer.cancel()
            self._quiet_timer = None
        if not self._parked:
            return
        if self.busy:
            if self.interruptible or self._protected:
                self.check_later()
        elif self._known and self.leaving is None:
            quiet = 0 if self.skips_quiet_time else QUIET_WITH_ACTIVE_BRANCH if self._active else QUIET_WITH_BRANCHES
            self._quiet_timer = self._loop.call_later(quiet, self._count_down, LOOP_TURNS_WITH_BRANCHES)
        else:
            self._quiet_timer = self._loop.call_soon(self._count_down, LOOP_TURNS)

    def _count_down(self, turns: int) -> None:
        self._quiet_timer = None
        if self.busy:  # a step or write has begun, and its end restarts the count-down
            self._reset_count_down()
        elif turns:
            self._quiet_timer = self._loop.call_soon(self._count_down, turns - 1)
        elif self.leaving is not None:
            self._run.seal(self.leaving)
        else:
            self._run.when_quiet(self._awaited())

    def _check(self) -> None:
        self._check_timer = None
        self._check_pause = min(self._check_pause * 2, LAST_CHECK)
        if self._run.outcome is None:
            self._run.check_waits(self._awaited())

    def _awaited(self) -> list[str]:
        return [step for _, step in self._parked.values() if step is not None]
