"""The database transaction of a `job.transaction` step."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from secrets import token_hex
from uuid import UUID

import asyncpg

from bikesched._base.errors import BikeschedError, DatabaseUnavailable
from bikesched._base.retries import Retries, error_text
from bikesched._store.adapter import as_asyncpg_error
from bikesched._store.batcher import SKIPPED, pause_after_skips
from bikesched._store.busy import is_busy
from bikesched._store.database import Database
from bikesched._store.pool import LONGEST_PAUSE, Pool, is_passing
from bikesched._store.session import Session, milliseconds
from bikesched._store.steps import StepStore, StepWrite, WriteResult, was_stored
from bikesched._store.streams import Emitted, store_emitted
from bikesched._store.transaction_thread import TransactionThread

LOCK_TIMEOUT = 1.0  # seconds for which a transaction keeps its connection and its locks while its job is locked


class RecordBlocked(Exception):
    """The step cannot be recorded for the moment. Its transaction is rolled back, and may begin again."""


@dataclass(slots=True)
class StepTransaction:
    argument: object  # for the step's function: an asyncpg connection, a SQLAlchemy session or Django's connection
    _session: Session
    _node_timeout: float

    @property
    def is_open(self) -> bool:
        return self._session.connection.is_in_transaction()

    @property
    def thread(self) -> TransactionThread | None:
        """Where the function must run, if the transaction is a blocking one."""
        connection: object = self._session.connection
        return connection if isinstance(connection, TransactionThread) else None

    async def record(self, store: StepStore, write: StepWrite, emitted: Emitted | None) -> WriteResult:
        """Write the step. That locks its job, so first limit how long a frozen process can hold the lock."""
        if emitted is not None:
            await emitted.items_stored()
        await self._session.fetch("limit_idling", milliseconds(self._node_timeout))
        deadline, skips = time.monotonic() + LOCK_TIMEOUT, 0
        while time.monotonic() < deadline:
            try:
                [result] = await store.record(self._session, [write])
                if emitted is not None and result is not SKIPPED and was_stored(result):
                    await store_emitted(self._session, [emitted], own_transaction=False)
            except Exception as raised:
                error = as_asyncpg_error(raised)
                # A serialization failure may be the function's own doing, and then comes every time.
                if is_passing(error) and not isinstance(error, asyncpg.SerializationError):
                    break
                raise
            if result is not SKIPPED:
                return result
            await asyncio.sleep(min(pause_after_skips(skips), self._node_timeout / 4))
            skips += 1
        raise RecordBlocked


@asynccontextmanager
async def step_transaction(
    database: Database, node_timeout: float, job_id: UUID, run: int, using: object
) -> AsyncIterator[StepTransaction]:
    """Commits unless the block raises. `using` is the user's sessionmaker or alias. None: a connection of our own."""
    tag = f"bikesched {job_id.hex} {run} {token_hex(4)}"  # `bikesched_end_stale_transactions` parses this
    session = None

    async def free_locks() -> None:
        """The server may not notice that we closed a silent connection. The next attempt would wait for its locks."""
        if session is not None and session.went_silent:
            await _end_stale_transactions(database.for_engine, tag)

    async with AsyncExitStack() as stack:
        stack.push_async_callback(free_locks)
        argument: object
        if using is None:
            setup = database.connector.transaction_setup + f"SET LOCAL application_name = '{tag}'"
            session = await stack.enter_async_context(_pooled(database.for_transactions, node_timeout / 2, setup))
            argument = session.connection
        else:
            argument, session = await stack.enter_async_context(database.callers.transaction(using))
            await session.fetch("name_transaction", tag)
        stack.callback(asyncio.create_task(_watch(database.for_engine, session, tag, node_timeout / 3)).cancel)
        yield StepTransaction(argument, session, node_timeout)


@asynccontextmanager
async def _pooled(pool: Pool, timeout: float, first_statement: str) -> AsyncIterator[Session]:
    session = await _begin(pool, timeout, first_statement)
    try:
        yield session
        await session.guard(session.connection.execute("COMMIT"))
    except Exception:
        with suppress(Exception):
            await session.guard(session.connection.execute("ROLLBACK"))
        raise
    except BaseException:
        session.connection.terminate()  # a cancelled task cannot be sure to finish a rollback
        raise
    finally:
        pool.release(session.connection)


async def _begin(pool: Pool, timeout: float, first_statement: str) -> Session:
    """Waits out an outage: nothing of the step has run yet, so no attempt is spent."""
    with Retries(pool.failing, "begin the transaction of a step", 0.02, LONGEST_PAUSE) as retries:
        while True:
            try:
                return await _try_to_begin(pool, timeout, first_statement)
            except DatabaseUnavailable as error:
                await retries.wait_after(error)


async def _try_to_begin(pool: Pool, timeout: float, first_statement: str) -> Session:
    session = Session(await pool.acquire(), pool.schema, timeout)
    try:
        await session.guard(session.connection.execute(f"BEGIN; {first_statement}"))
    except BaseException as error:
        session.connection.terminate()
        pool.release(session.connection)
        if not isinstance(error, Exception):
            raise
        pool.drop_idle()
        raise DatabaseUnavailable(error_text(error)) from error
    return session


async def _watch(pool: Pool, session: Session, tag: str, interval: float) -> None:
    """Close the step's connection if it goes silent. No timeout can tell, since the function may take any time.

    It is silent if, at two checks in a row, the function awaits a reply while the server has stayed idle.
    Each check also ends the transactions of dead nodes, whose locks may be what the function waits for.
    """
    stalled_since = None
    with suppress(BikeschedError):
        while True:
            await asyncio.sleep(interval)
            await _end_stale_transactions(pool)
            idle_since = await _idle_since(pool, tag) if is_busy(session.connection) else None
            if idle_since is not None and idle_since == stalled_since:
                await _end_stale_transactions(pool, tag)
                return session.connection.terminate()
            stalled_since = idle_since


async def _end_stale_transactions(pool: Pool, tag: str | None = None) -> None:
    """End the transactions of runs that are over, and the one with this tag."""
    await pool.run(lambda session: session.call("end_stale_transactions", tag))


async def _idle_since(pool: Pool, tag: str) -> float | None:
    """Since when the tagged backend has been idle, in epoch seconds. None if it is working, and 0 if it is gone."""
    [row] = await pool.run(lambda session: session.call("idle_since", tag))
    since: float | None = row["bikesched_idle_since"]
    return since
