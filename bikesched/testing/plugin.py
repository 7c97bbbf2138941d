"""The pytest plugin, which pytest finds by its entry point. It starts nothing until a test asks for a fixture.

Pytest loads it in every project that has bikesched installed, with or without the `pytest` extra. So it must load
under old versions of pytest and pytest-asyncio too: it uses no `pytest.StashKey` and no new-style hook wrapper.
"""

from __future__ import annotations

import asyncio
import inspect
import sys
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from contextlib import ExitStack, closing
from typing import Any, Unpack
from weakref import WeakKeyDictionary

import anyio.to_thread
import pytest

from bikesched import Bikesched
from bikesched._app.frameworks import framework_test_database
from bikesched._app.internal import settings_of
from bikesched._store.scratch_databases import EMPTY_TEMPLATE
from bikesched.testing._blocking import BlockingHarness, StartBlockingHarness
from bikesched.testing._databases import DatabaseSupply, server
from bikesched.testing._harness import Harness, HarnessOptions, StartHarness

_harnesses: dict[pytest.Item, list[Harness | BlockingHarness]] = {}
_supplies: WeakKeyDictionary[pytest.Config, tuple[DatabaseSupply, ExitStack]] = WeakKeyDictionary()


class _TestDatabase:
    """A test's one database. It is chosen at first need, when it is known which tables it should come with."""

    def __init__(self, config: pytest.Config, stack: ExitStack) -> None:
        self._config = config
        self._stack = stack
        self._dsn: str | None = None

    def dsn(self, bikesched: Bikesched | None = None) -> str:
        if (own := framework_test_database(bikesched)) is not None:
            return own
        if self._dsn is None:
            supply = _supply(self._config)
            template = (
                supply.template(settings_of(bikesched).schema) if isinstance(bikesched, Bikesched) else EMPTY_TEMPLATE
            )
            self._dsn = self._stack.enter_context(supply.lend(template))
        return self._dsn


def _supply(config: pytest.Config) -> DatabaseSupply:
    """No fixture, so that tests which bring their own `dsn` start no server."""
    if config not in _supplies:
        stack = ExitStack()
        config.add_cleanup(stack.close)
        _supplies[config] = stack.enter_context(closing(DatabaseSupply(stack.enter_context(server())))), stack
    return _supplies[config][0]


@pytest.fixture
def _bikesched_database(pytestconfig: pytest.Config) -> Iterator[_TestDatabase]:
    with ExitStack() as stack:
        yield _TestDatabase(pytestconfig, stack)


@pytest.fixture
def bikesched_dsn(_bikesched_database: _TestDatabase) -> str:
    """The DSN of a fresh, empty database, which is dropped after the test. The test's harness uses it too."""
    return _bikesched_database.dsn()


@pytest.fixture
def bikesched_harness(request: pytest.FixtureRequest, _bikesched_database: _TestDatabase) -> Iterator[StartHarness]:
    """`harness = await bikesched_harness(bikesched)` starts the instance on the test's database until the test ends.

    It takes the options of `bikesched.testing.Harness`.
    """
    # A plain fixture suits every async plugin. Depending on an async one keeps the test's loop open for the clean-up.
    if request.node.get_closest_marker("asyncio"):
        request.getfixturevalue("_bikesched_asyncio_loop")
    elif "anyio_backend" in request.fixturenames:
        request.getfixturevalue("_bikesched_anyio_loop")

    async def start(bikesched: Bikesched, /, **options: Unpack[HarnessOptions]) -> Harness:
        if options.get("dsn") is None:
            options["dsn"] = await anyio.to_thread.run_sync(_bikesched_database.dsn, bikesched)
        harness = Harness(bikesched, **options)
        await harness.start()
        stack.callback(_stop, harness, asyncio.get_running_loop())
        _harnesses.setdefault(request.node, []).append(harness)
        return harness

    with ExitStack() as stack:
        yield start
    _harnesses.pop(request.node, None)


@pytest.fixture
def bikesched_sync_harness(
    request: pytest.FixtureRequest, _bikesched_database: _TestDatabase
) -> Iterator[StartBlockingHarness]:
    """`harness = bikesched_sync_harness(bikesched)` is the same for a plain `def` test, as with `TestClient`."""

    def start(bikesched: Bikesched, /, **options: Unpack[HarnessOptions]) -> BlockingHarness:
        if options.get("dsn") is None:
            options["dsn"] = _bikesched_database.dsn(bikesched)
        harness = stack.enter_context(BlockingHarness(bikesched, **options))
        _harnesses.setdefault(request.node, []).append(harness)
        return harness

    with ExitStack() as stack:
        yield start
    _harnesses.pop(request.node, None)


def _stop(harness: Harness, loop: asyncio.AbstractEventLoop) -> None:
    (asyncio.run if loop.is_closed() else loop.run_until_complete)(harness.stop())


@pytest.fixture
async def _bikesched_anyio_loop() -> AsyncIterator[None]:
    yield


def pytest_configure(config: pytest.Config) -> None:
    """Add the fixture that keeps pytest-asyncio's loop open."""
    # Never import pytest-asyncio here: a project may have turned it off because it does not load under its pytest.
    fixture: Callable[..., Callable[[Any], Any]] = getattr(sys.modules.get("pytest_asyncio"), "fixture", pytest.fixture)
    options: dict[str, Any] = {}
    if "loop_scope" in inspect.signature(fixture).parameters:  # since pytest-asyncio 0.24
        options["loop_scope"] = "function"

    class AsyncioLoopPlugin:
        @fixture(**options)
        async def _bikesched_asyncio_loop(self) -> AsyncIterator[None]:
            yield

    config.pluginmanager.register(AsyncioLoopPlugin())


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    """Drop the last databases now. Ten seconds after its session has ended, xdist kills a worker."""
    if session.config in _supplies:
        _supplies.pop(session.config)[1].close()


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    """Show the errors in a failed test's jobs below its own."""
    report = (yield).get_result()
    if report.failed and (errors := "\n".join(filter(None, (h.report() for h in _harnesses.get(item, []))))):
        if add_section := getattr(report.longrepr, "addsection", None):
            add_section("Errors in jobs", errors)
        else:
            report.sections.append(("Errors in jobs", errors))
