"""The pytest plugin, which pytest finds by its entry point. It starts nothing until a test asks for a fixture."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Generator, Iterator
from contextlib import ExitStack, closing, suppress
from typing import Unpack

import anyio.to_thread
import pytest

from bikesched import Bikesched
from bikesched.testing._blocking import BlockingHarness, StartBlockingHarness
from bikesched.testing._databases import EMPTY, Stock, server
from bikesched.testing._harness import Harness, HarnessOptions, StartHarness
from bikesched.testing._seam import schema_of

_HARNESSES = pytest.StashKey[list[Harness | BlockingHarness]]()
_STOCK = pytest.StashKey[Stock]()


class _TestDatabase:
    """A test's one database. It is chosen at first need, when it is known which tables it should come with."""

    def __init__(self, config: pytest.Config, stack: ExitStack) -> None:
        self._config = config
        self._stack = stack
        self._dsn: str | None = None

    def dsn(self, bikesched: Bikesched | None = None) -> str:
        if self._dsn is None:
            stock = _stock(self._config)
            template = stock.template(schema_of(bikesched)) if isinstance(bikesched, Bikesched) else EMPTY
            self._dsn = self._stack.enter_context(stock.lend(template))
        return self._dsn


def _stock(config: pytest.Config) -> Stock:
    """No fixture, so that tests which bring their own `dsn` start no server."""
    if _STOCK not in config.stash:
        stack = ExitStack()
        config.add_cleanup(stack.close)
        config.stash[_STOCK] = stack.enter_context(closing(Stock(stack.enter_context(server()))))
    return config.stash[_STOCK]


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
        request.node.stash.setdefault(_HARNESSES, []).append(harness)
        return harness

    with ExitStack() as stack:
        yield start
    request.node.stash[_HARNESSES] = []


@pytest.fixture
def bikesched_sync_harness(
    request: pytest.FixtureRequest, _bikesched_database: _TestDatabase
) -> Iterator[StartBlockingHarness]:
    """`harness = bikesched_sync_harness(bikesched)` is the same for a plain `def` test, as with `TestClient`."""

    def start(bikesched: Bikesched, /, **options: Unpack[HarnessOptions]) -> BlockingHarness:
        if options.get("dsn") is None:
            options["dsn"] = _bikesched_database.dsn(bikesched)
        harness = stack.enter_context(BlockingHarness(bikesched, **options))
        request.node.stash.setdefault(_HARNESSES, []).append(harness)
        return harness

    with ExitStack() as stack:
        yield start
    request.node.stash[_HARNESSES] = []


def _stop(harness: Harness, loop: asyncio.AbstractEventLoop) -> None:
    (asyncio.run if loop.is_closed() else loop.run_until_complete)(harness.stop())


@pytest.fixture
async def _bikesched_anyio_loop() -> AsyncIterator[None]:
    yield


with suppress(ImportError):
    import pytest_asyncio

    @pytest_asyncio.fixture(loop_scope="function")
    async def _bikesched_asyncio_loop() -> AsyncIterator[None]:
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Show the errors in a failed test's jobs below its own."""
    report = yield
    if report.failed and (errors := "\n".join(filter(None, (h.report() for h in item.stash.get(_HARNESSES, []))))):
        if add_section := getattr(report.longrepr, "addsection", None):
            add_section("Errors in jobs", errors)
        else:
            report.sections.append(("Errors in jobs", errors))
    return report
