"""The part of the internal API that ties a `Bikesched` to a blocking web framework and its database."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, cast
from uuid import UUID

from bikesched._app import bridge
from bikesched._app.bikesched import Bikesched
from bikesched._app.client import Client
from bikesched._model.info import JobInfo
from bikesched._store.callers import blocking_adapter
from bikesched._store.dsn import Dsn
from bikesched._store.frameworks import job_with_values

T = TypeVar("T")


class FrameworkDsn(Dsn, ABC):
    """A database that a framework's settings describe, and that its test runner replaces."""

    @abstractmethod
    def test_database(self) -> str:
        """The DSN for a harness. Raises `UsageError` unless the framework is on a test's database."""


class LoadedJob(NamedTuple):
    info: JobInfo
    node: str | None  # the name of the node that is running it
    payload: Any
    result: Any


def attach(bikesched: Bikesched, dsn: FrameworkDsn, open_transaction: Callable[[], object]) -> None:
    """`open_transaction` gives the calling thread's connection if that is in a transaction. Blocking calls join it."""
    bikesched._lifecycle.config = replace(bikesched._lifecycle.config, source=dsn)
    bikesched._open_transaction = open_transaction


def framework_test_database(bikesched: object) -> str | None:
    """None unless a framework chooses this instance's database."""
    source = bikesched._lifecycle.config.source if isinstance(bikesched, Bikesched) else None
    return source.test_database() if isinstance(source, FrameworkDsn) else None


def read_job(bikesched: Bikesched, job_id: UUID, connection: object) -> LoadedJob | None:
    """The job as a blocking connection sees it, with its values as plain JSON."""
    adapter = blocking_adapter(connection)

    async def read(client: Client) -> LoadedJob | None:
        session = await client._node().store.callers.session(adapter)
        if (job := await job_with_values(session, job_id, client._builder.codecs.texts)) is None:
            return None
        load = client._builder.codecs.of(Any).load
        result = None if job.result is None else load(job.result, "the job's result")
        return LoadedJob(job.info, job.node, load(job.payload, "the payload"), result)

    return bridge.call_in_this_thread(bikesched, read)


def call_on_loop(bikesched: Bikesched, operation: Callable[[Bikesched], Awaitable[T]]) -> T:
    """Run async code with the started instance, or the copy that `bikesched.sync` starts, and wait for it."""
    return bridge.call(bikesched, lambda started: operation(cast("Bikesched", started)))
