"""A step whose database work commits together with its record, and so happens exactly once."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from secrets import token_hex
from typing import TYPE_CHECKING, Any

from bikesched._base.errors import BikeschedError, DatabaseUnavailable, InvalidArgument, SerializationError, UsageError
from bikesched._run.arguments import blame
from bikesched._run.context import current_step
from bikesched._run.journal import Step
from bikesched._run.outcome import permanent
from bikesched._run.steps import NOTHING, Plan
from bikesched._store.pool import LONGEST_PAUSE, Pool
from bikesched._store.session import Session, milliseconds

if TYPE_CHECKING:
    from bikesched._run.node_context import NodeContext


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
                value = await self.invoke(self.fn, (argument, *self.args))
                if current_step()._postponed:
                    raise _Rollback
                if not session.connection.is_in_transaction():
                    raise permanent(
                        UsageError(f"step {self.name!r} ended its own transaction; leave that to bikesched")
                    )
                try:
                    draft, _ = self.success(step, value)
                except SerializationError as error:
                    run.journal.misuse(error)
                await session.fetch("limit_idling", milliseconds(run.node.node_timeout))
                [answer] = await run.node.steps.record(session, [draft])
                if answer is not None and (answer["lost"] or answer["repeated"]):
                    run.journal.apply(step, draft, answer)
                    raise _Rollback
            run.journal.apply(step, draft, answer)
        return NOTHING

    @asynccontextmanager
    async def _transaction(self) -> AsyncIterator[tuple[object, Session]]:
        """Gives what the function is passed, and the same transaction for our own statements."""
        node = self.run.node
        tag = f"bikesched {self.run.id.hex} {self.run.number} {token_hex(4)}"
        set_tag = f"SET LOCAL application_name = '{tag}'"
        session = None

        async def free_locks() -> None:
            """The server may not hear of a silent connection's end, and the next attempt would wait for its locks."""
            if session is not None and session.went_silent:
                await _ask(node, "end_stale_transactions", tag)

        async with AsyncExitStack() as stack:
            stack.push_async_callback(free_locks)
            if self.using is None:
                argument, session = await stack.enter_async_context(_own_transaction(node, set_tag))
            else:
                try:
                    argument, session = await stack.enter_async_context(node.database.callers.transaction(self.using))
                except InvalidArgument as error:
                    self.run.journal.misuse(blame(error, self.name))
                await session.connection.execute(set_tag)
            stack.callback(asyncio.create_task(_watch(node, session, tag)).cancel)
            yield argument, session


@asynccontextmanager
async def _own_transaction(node: NodeContext, first_statement: str) -> AsyncIterator[tuple[object, Session]]:
    pool = node.database.for_transactions
    session = await _begin(pool, node.node_timeout / 2, first_statement)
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


async def _watch(node: NodeContext, session: Session, tag: str) -> None:
    """The function may take as long as it likes, so no timeout can tell that its connection has gone silent.

    It has if, on two looks in a row, the function waits for an answer and the server has no question.
    Each look also ends the transactions of dead nodes, whose locks may be what the function waits for.
    """
    stalled_since = None
    with suppress(BikeschedError):
        while True:
            await asyncio.sleep(node.node_timeout / 3)
            await _ask(node, "end_stale_transactions")
            asking = any(_awaits_answer(task, session.connection) for task in asyncio.all_tasks())
            idle_since = await _ask(node, "idle_since", tag) if asking else None
            if idle_since is not None and idle_since == stalled_since:
                await _ask(node, "end_stale_transactions", tag)
                return session.connection.terminate()
            stalled_since = idle_since


async def _ask(node: NodeContext, function: str, *arguments: object) -> Any:
    return (await node.database.for_engine.run(lambda session: session.call(function, *arguments)))[0][0]


def _awaits_answer(task: asyncio.Task[Any], connection: object) -> bool:
    """asyncpg has no public way to ask whether a connection is busy, but it shows in what a task awaits."""
    coroutine: Any = task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        if frame.f_globals.get("__name__", "").startswith("asyncpg."):
            owner = frame.f_locals.get("self")  # the connection, or its statement, cursor or savepoint
            if owner is connection or getattr(owner, "_connection", None) is connection:
                return True
        coroutine = coroutine.cr_await
    return False


async def _begin(pool: Pool, patience: float, first_statement: str) -> Session:
    """Waits out an outage: nothing of the step has run yet, so no attempt is spent."""
    while True:
        with suppress(DatabaseUnavailable):
            session = Session(await pool.acquire(), pool.schema, patience)
            try:
                await session.guard(session.connection.execute(f"BEGIN; {first_statement}"))
            except BaseException as error:
                session.connection.terminate()
                pool.release(session.connection)
                if not isinstance(error, Exception):
                    raise
                pool.drop_idle()
            else:
                return session
        await asyncio.sleep(LONGEST_PAUSE)
