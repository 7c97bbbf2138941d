"""A `Bikesched` under test."""

from __future__ import annotations

from collections.abc import Awaitable
from contextlib import AsyncExitStack, nullcontext
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Protocol, Self, TypedDict, Unpack
from uuid import UUID

import anyio.to_thread

from bikesched import Bikesched, ErrorInfo, HeldJob, InvalidArgument, Observation, RunEnded, StepEnded, UsageError
from bikesched._app.admin.paging import MAX_PAGE
from bikesched._app.config import Config
from bikesched._app.frameworks import framework_test_database
from bikesched._app.internal import lifecycle_of, reconfigured, settings_of
from bikesched._base import arguments as check
from bikesched._base.arguments import Duration
from bikesched._store.dsn import parse_dsn
from bikesched.testing._databases import fresh_database
from bikesched.testing._lifespans import LifespanController
from bikesched.testing._replay import ReplayChecker
from bikesched.testing._timeline import Timeline

SETTLE_TIMEOUT = 30
SHUTDOWN_TIMEOUT = 1.0  # Short, because a test that has ended no longer needs its handlers to finish.
MAX_REPORTED = 10


def _refuse_started(bikesched: Bikesched) -> None:
    lifecycle = lifecycle_of(bikesched)
    if lifecycle.controller is not None:
        raise UsageError("this Bikesched is in a harness already")
    if lifecycle.node_if_started() is not None:
        raise UsageError("this Bikesched is started already. Start the harness first, and then your app's lifespan")


class HarnessOptions(TypedDict, total=False):
    """The arguments of `Harness`, for functions that pass them on."""

    dsn: str | None
    resources: object
    replay: bool
    start_at: datetime | None


class StartHarness(Protocol):
    """The type of the fixture `bikesched_harness`."""

    def __call__(self, bikesched: Bikesched, /, **options: Unpack[HarnessOptions]) -> Awaitable[Harness]: ...


class Harness:
    """Runs a `Bikesched` on a test's database, whose clock stands still until the test moves it.

    Use it as `async with Harness(bikesched) as harness`. Afterwards the instance is as it was.

    Args:
        bikesched: Not yet started. It works even if made with `work=False`, and deletes no ended jobs.
        dsn: The database. None: a fresh one, on the server in `BIKESCHED_TEST_DSN` or on an embedded one.
            For the instance of a Django project, it is Django's test database.
            Harnesses with the same `dsn` are nodes of one fleet, with one clock.
        resources: Replaces the instance's: a function that returns an async context manager, or anything that is not
            callable, which is then `job.resources` itself.
        replay: Restart each handler after every step, and fail its job with `ReplayError` if it then skips a recorded
            step or passes it other arguments.
        start_at: What the clock says at first. None: the real time.
    """

    _has_own_loop = False  # True in a `BlockingHarness`, whose node may move to an app's loop and back.

    def __init__(
        self,
        bikesched: Bikesched,
        *,
        dsn: str | None = None,
        resources: object = None,
        replay: bool = False,
        start_at: datetime | None = None,
    ) -> None:
        if not isinstance(bikesched, Bikesched):
            raise check.wrong_type("bikesched", "a Bikesched", bikesched)
        self.bikesched = bikesched
        self._dsn = framework_test_database(bikesched) if dsn is None else dsn
        self._resources: Any = (
            resources if resources is None or callable(resources) else partial(nullcontext, resources)
        )
        self._replay = check.flag(replay, "replay")
        self._start_at = None if start_at is None else check.aware(start_at, "start_at")
        self._stack = AsyncExitStack()
        self._started: tuple[str, Timeline] | None = None
        self._controllers: dict[Bikesched, LifespanController] = {}
        self._failures: dict[tuple[UUID, str | None], str] = {}

    @property
    def dsn(self) -> str:
        """The test's database."""
        return self._running()[0]

    async def start(self) -> None:
        """Stop the clock and start the instance."""
        _refuse_started(self.bikesched)
        async with AsyncExitStack() as stack:
            dsn = await stack.enter_async_context(fresh_database()) if self._dsn is None else self._dsn
            stack.callback(self._controllers.clear)
            timeline = await self._add(self.bikesched, stack, dsn, self._start_at)
            self._started, self._stack = (dsn, timeline), stack.pop_all()

    async def deploy(self, bikesched: Bikesched) -> None:
        """Let another instance, with other versions of the handlers, run the jobs from now on. Then settle.

        It becomes `harness.bikesched`. The earlier instance runs no more jobs, but its handles go on working, and it
        can be deployed again.
        """
        dsn = self._running()[0]
        if not isinstance(bikesched, Bikesched):
            raise check.wrong_type("bikesched", "a Bikesched", bikesched)
        if bikesched not in self._controllers:
            _refuse_started(bikesched)
            if settings_of(bikesched).schema != settings_of(self.bikesched).schema:
                raise InvalidArgument("the Bikesched to deploy must have the same schema as the one that it replaces")
        await self._controllers[self.bikesched].restart(works=False)
        if bikesched in self._controllers:
            await self._controllers[bikesched].restart(works=True)
        else:
            await self._add(bikesched, self._stack, dsn, None)
        self.bikesched = bikesched
        await self.settle()

    async def held(self) -> list[HeldJob]:
        """Settle, and list the jobs that are held because their handlers have changed, each with the reason."""
        await self.settle()
        return await anyio.to_thread.run_sync(partial(self.bikesched.sync.admin.held, limit=MAX_PAGE))

    async def stop(self) -> None:
        """Stop the instance, and put it and the clock back as they were."""
        self._started = None
        await self._stack.aclose()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._annotate(error)
        await self.stop()

    async def now(self) -> datetime:
        """The time on the database's clock."""
        return await self._running()[1].now()

    async def settle(self, timeout: Duration = SETTLE_TIMEOUT) -> None:
        """Wait until nothing is running or due. Jobs that no handler takes, or that a pause or a limit holds, stay.

        Raises:
            NotSettled: That has not happened after `timeout`, in real time.
        """
        await self.advance(0, timeout)

    async def advance(self, duration: Duration | datetime, timeout: Duration = SETTLE_TIMEOUT) -> None:
        """Settle, and move the clock by a duration or to a moment, stopping to settle at each deadline on the way.

        `timeout` applies to each of those stops.
        """
        timeline, seconds = self._running()[1], check.seconds(timeout, "timeout", positive=True)
        goal = check.seconds_or_moment(duration, "duration")
        by = goal - await timeline.now() if isinstance(goal, datetime) else timedelta(seconds=goal)
        if by < timedelta(seconds=-1):  # A time that was just read is already some microseconds in the past.
            raise InvalidArgument(f"the clock cannot go back, and {goal} was {-by} ago")
        await timeline.advance(by, seconds)

    def report(self) -> str:
        """The traceback of the latest error in each job and step that had one, and why a job was held. May be empty."""
        reports = list(self._failures.values())
        more = [f"(and {len(reports) - MAX_REPORTED} more)"] if len(reports) > MAX_REPORTED else []
        return "\n".join([*reports[:MAX_REPORTED], *more])

    async def _add(self, bikesched: Bikesched, stack: AsyncExitStack, dsn: str, start_at: datetime | None) -> Timeline:
        middleware = ReplayChecker(deployed=bool(self._controllers)).around if self._replay else None
        config = self._test_config(lifecycle_of(bikesched).config, dsn)
        stack.enter_context(reconfigured(bikesched, config, self._record_failure, middleware))
        timeline = await stack.enter_async_context(Timeline.joined(bikesched, dsn, start_at))
        controller = LifespanController(bikesched, self._has_own_loop)
        await stack.enter_async_context(controller.running())
        self._controllers[bikesched] = controller
        return timeline

    def _test_config(self, config: Config, dsn: str) -> Config:
        # Retention runs on real time, so after a jump of the clock it would delete jobs at a random point of the test.
        settings = replace(
            config.settings,
            work=True,
            migrate=True,
            retention=None,
            failed_retention=None,
            lingers=False,
            shutdown_timeout=SHUTDOWN_TIMEOUT,
        )
        return Config(parse_dsn(dsn, "dsn"), None, settings, self._resources or config.resources)

    def _running(self) -> tuple[str, Timeline]:
        if self._started is None:
            raise UsageError("this Harness is not started: use it as `async with Harness(bikesched) as harness`")
        return self._started

    def _annotate(self, error: BaseException | None) -> None:
        if isinstance(error, Exception) and (report := self.report()):
            error.add_note(f"\nErrors in jobs:\n{report}")

    def _record_failure(self, record: Observation) -> None:
        if isinstance(record, RunEnded | StepEnded) and record.exception is not None:
            step = record.step if isinstance(record, StepEnded) else None
            where = f"job {record.job_id} ({record.name}), {f'step {step!r}, ' if step else ''}attempt {record.attempt}"
            self._failures[record.job_id, step] = f"{where}:\n{ErrorInfo.of(record.exception).traceback}"
