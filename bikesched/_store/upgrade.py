"""Upgrading the schema while nodes and callers go on using it.

Each step is short or concurrent, and safe to repeat. The version rises only with the last transaction, so an upgrade
that was killed leaves a schema that the old nodes still use, and the next upgrade starts again from the top.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar

import asyncpg

from bikesched._base.backoff import Backoff
from bikesched._base.errors import SchemaError
from bikesched._store import scripts
from bikesched._store.connector import Connector
from bikesched._store.release import MigrationStep, StepKind, release
from bikesched._store.session import Session, qualified, quoted

T = TypeVar("T")

logger = logging.getLogger("bikesched")

SLOW = 5.0  # seconds
_SLOW_INDEX = (
    "the upgrade is still building the index %s. That takes a while on a large table, and also waits for every "
    "transaction in this database that began before it: see pg_stat_progress_create_index"
)

# The idle timeout keeps a process that freezes in the middle of a batch from holding its rows for long.
_LIMITS = (
    "SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = '10s';"
    f"SET LOCAL lock_timeout = '{scripts.LOCK_TIMEOUT}';"
)


@asynccontextmanager
async def upgrade_lock(connector: Connector, schema: str) -> AsyncIterator[None]:
    """Lets one process at a time upgrade.

    An open transaction holds the lock, since a pooler keeps no session's locks. Others poll for it: a concurrent index
    build waits for every statement that began before it, so it would deadlock with one that waits for this lock.
    """
    attempt = (
        f"BEGIN ISOLATION LEVEL READ COMMITTED; SELECT WHERE pg_try_advisory_xact_lock({scripts.lock_key(schema)})"
    )
    connection, backoff = await connector.open(), Backoff(0.05, 1)
    try:
        while await connection.execute(attempt) == "SELECT 0":
            await connection.execute("ROLLBACK")
            if not backoff.failures:
                logger.info("waiting for another process to finish upgrading the tables in schema %r", schema)
            await backoff.sleep()
        await connection.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
        yield
    finally:
        connection.terminate()


class Upgrade:
    """Run it under `upgrade_lock`, on a connection of its own."""

    def __init__(self, session: Session, pooled: bool) -> None:
        self._session = session
        self._connection = session.connection
        self._schema = session.schema
        self._pooled = pooled

    async def run(self, installed: int) -> None:
        await self._refuse_old_nodes()
        if not self._pooled:  # an index is built outside any transaction, and may take long
            await self._connection.execute("SET statement_timeout = 0")
        steps = release().steps_after(installed)
        for step in steps:
            if step.kind is StepKind.TRANSACTION:
                await self._when_unlocked(step.name, partial(self._transaction, step.sql))
            elif step.kind is StepKind.INDEX:
                await self._when_unlocked(step.name, partial(self._change_index, step))
            elif step.kind is StepKind.BATCHES:
                await self._in_batches(step)
        last = scripts.last_transaction(self._schema, [s for s in steps if s.kind is StepKind.WITH_FUNCTIONS])
        await self._when_unlocked("the functions", partial(self._switch, last))
        logger.info(
            "upgraded the tables in schema %r from version %d to %d", self._schema, installed, release().version
        )

    async def _switch(self, last_transaction: str) -> None:
        await self._refuse_old_nodes()  # one may have started since the upgrade did
        await self._transaction(last_transaction)

    async def _refuse_old_nodes(self) -> None:
        try:
            await self._when_unlocked("the nodes", partial(self._transaction, scripts.refuse_old_nodes()))
        except asyncpg.ObjectInUseError as error:
            raise SchemaError(error.args[0]) from None

    async def _transaction(self, sql: str) -> None:
        """One message is one transaction, which the server finishes or undoes whatever becomes of this process."""
        await self._connection.execute(_LIMITS + scripts.in_schema(self._schema, sql))

    async def _change_index(self, step: MigrationStep) -> None:
        name = scripts.index_name(step)
        index = f"{quoted(self._schema)}.{name}"
        if scripts.creates_index(step) and any(
            row["valid"] for row in await self._session.fetch("index_is_valid", index)
        ):
            return
        await self._connection.execute(f"DROP INDEX CONCURRENTLY IF EXISTS {index}")
        if scripts.creates_index(step):
            create, _, definition = step.sql.partition(f" INDEX {name}")
            notice = asyncio.get_running_loop().call_later(SLOW, logger.warning, _SLOW_INDEX, name)
            try:
                await self._connection.execute(
                    f"{create} INDEX CONCURRENTLY {name}{qualified(self._schema, definition)}"
                )
            finally:
                notice.cancel()

    async def _in_batches(self, step: MigrationStep) -> None:
        async def batch(cursor: str | None) -> str | None:
            async with self._connection.transaction():
                await self._connection.execute(_LIMITS)
                reached: str | None = await self._connection.fetchval(qualified(self._schema, step.sql), cursor)
                return reached

        cursor = None
        while (cursor := await self._when_unlocked(step.name, partial(batch, cursor))) is not None:
            pass

    async def _when_unlocked(self, what: str, attempt: Callable[[], Awaitable[T]]) -> T:
        backoff = Backoff(0.1, 2)
        while True:
            try:
                return await attempt()
            except (asyncpg.LockNotAvailableError, asyncpg.DeadlockDetectedError):
                if backoff.failures % 10 == 3:
                    logger.warning(
                        "the upgrade waits for a transaction that has used bikesched's tables to end (at %s)", what
                    )
            await backoff.sleep()
