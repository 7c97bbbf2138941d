"""The harness for tests that are not async."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from datetime import datetime
from typing import Protocol, Self, TypeVar, Unpack

from anyio.from_thread import BlockingPortal, BlockingPortalProvider

from bikesched import Bikesched, HeldJob, UsageError
from bikesched._base.arguments import Duration
from bikesched.testing._harness import SETTLE_TIMEOUT, Harness, HarnessOptions

T = TypeVar("T")

_shared_portal = BlockingPortalProvider()  # Harnesses on one database share a clock, and so need one loop.


class StartBlockingHarness(Protocol):
    """The type of the fixture `bikesched_sync_harness`."""

    def __call__(self, bikesched: Bikesched, /, **options: Unpack[HarnessOptions]) -> BlockingHarness: ...


class BlockingHarness:
    """A `Harness` whose methods block, for tests of code on `bikesched.sync`, and for FastAPI's `TestClient`.

    Use it as `with BlockingHarness(bikesched) as harness`. Jobs run on a background thread; while an app's lifespan
    has the instance started, they run on that app's event loop.
    """

    def __init__(self, bikesched: Bikesched, **options: Unpack[HarnessOptions]) -> None:
        self._harness = Harness(bikesched, **options)
        self._harness._has_own_loop = True
        self._portal: BlockingPortal | None = None
        self._stack = ExitStack()
        self.bikesched = bikesched

    @property
    def dsn(self) -> str:
        """The test's database."""
        return self._harness.dsn

    def start(self) -> None:
        """Stop the clock and start the instance."""
        with ExitStack() as stack:
            portal = stack.enter_context(_shared_portal)
            portal.call(self._harness.start)
            stack.callback(portal.call, self._harness.stop)
            self._portal, self._stack = portal, stack.pop_all()

    def stop(self) -> None:
        """Stop the instance, and put it and the clock back as they were."""
        self._portal = None
        self._stack.close()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._harness._annotate(error)
        self.stop()

    def now(self) -> datetime:
        """As `Harness.now`."""
        return self._call(self._harness.now)

    def settle(self, timeout: Duration = SETTLE_TIMEOUT) -> None:
        """As `Harness.settle`."""
        self.advance(0, timeout)

    def advance(self, duration: Duration | datetime, timeout: Duration = SETTLE_TIMEOUT) -> None:
        """As `Harness.advance`."""
        self._call(lambda: self._harness.advance(duration, timeout))

    def deploy(self, bikesched: Bikesched) -> None:
        """As `Harness.deploy`."""
        self._call(lambda: self._harness.deploy(bikesched))
        self.bikesched = bikesched

    def held(self) -> list[HeldJob]:
        """As `Harness.held`."""
        return self._call(self._harness.held)

    def report(self) -> str:
        """As `Harness.report`."""
        return self._harness.report()

    def _call(self, function: Callable[[], Awaitable[T]]) -> T:
        if self._portal is None:
            raise UsageError("this BlockingHarness is not started: use it as `with BlockingHarness(bikesched)`")
        call = self._portal.start_task_soon(function)
        try:
            return call.result()
        finally:
            call.cancel()  # The call is still running after Ctrl-C or a test's timeout.
