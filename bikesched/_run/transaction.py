"""A step whose database work commits together with its record, and so happens exactly once."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from bikesched._model.errors import DatabaseUnavailable, UsageError
from bikesched._run.context import current_step
from bikesched._run.journal import Step
from bikesched._run.outcome import permanent
from bikesched._run.steps import NOTHING, Plan
from bikesched._store.pool import LONGEST_PAUSE, Pool
from bikesched._store.session import Session


class _Rollback(Exception):
    """The step must not commit, though its function raised nothing."""


class TransactionPlan(Plan):
    """If the answer to the commit is lost, the attempt's failure is written under the same revision as its success.
    So the database takes whichever came first, and says which."""

    using: object = None

    async def call(self, step: Step) -> Any:
        run = self.run
        with suppress(_Rollback):
            async with self._transaction() as (argument, session):
                value = await self.invoke(self.fn, argument, *self.args)
                if current_step()._postponed:
                    raise _Rollback
                if not session.connection.is_in_transaction():
                    raise permanent(
                        UsageError(f"step {self.name!r} ended its own transaction; leave that to bikesched")
                    )
                draft, _ = self.success(step, value)
                await session.fetch("limit_idling", run.host.node_timeout)
                [answer] = await run.host.steps.record(session, [draft])
                if answer is not None and (answer["lost"] or answer["repeated"]):
                    run.journal.apply(step, draft, answer)
                    raise _Rollback
            run.journal.apply(step, draft, answer)
        return NOTHING

    @asynccontextmanager
    async def _transaction(self) -> AsyncIterator[tuple[object, Session]]:
        """Gives what the function is passed, and the same transaction for our own statements."""
        host = self.run.host
        if self.using is not None:
            async with host.database.callers.transaction(self.using) as pair:
                yield pair
            return
        pool = host.database.for_transactions
        session = await _begin(pool, host.node_timeout / 2)
        try:
            yield session.connection, session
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


async def _begin(pool: Pool, patience: float) -> Session:
    """Waits out an outage: nothing of the step has run yet, so no attempt is spent."""
    while True:
        with suppress(DatabaseUnavailable):
            session = Session(await pool.acquire(), pool.schema, patience)
            try:
                await session.guard(session.connection.execute("BEGIN"))
            except BaseException as error:
                session.connection.terminate()
                pool.release(session.connection)
                if not isinstance(error, Exception):
                    raise
                pool.drop_idle()
            else:
                return session
        await asyncio.sleep(LONGEST_PAUSE)
