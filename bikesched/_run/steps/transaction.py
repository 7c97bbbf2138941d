"""A step whose database work commits together with its record, and so happens exactly once."""

from __future__ import annotations

from contextlib import AsyncExitStack, suppress
from typing import Any

from bikesched._base.errors import InvalidArgument, SerializationError, UsageError, WrongType
from bikesched._codec.annotations import is_async
from bikesched._run.arguments import blame
from bikesched._run.context import current_step
from bikesched._run.outcome import permanent
from bikesched._run.step import Step
from bikesched._run.steps.compensable import CompensablePlan
from bikesched._run.steps.plan import NOTHING
from bikesched._store.step_transactions import RecordBlocked, step_transaction
from bikesched._store.steps import was_stored

_NOT_ASYNC = "with a blocking sessionmaker or a Django alias as using=, the function must be a plain def"


class _Rollback(Exception):
    """The step must not commit, though its function raised nothing."""


class _Disconnect(BaseException):
    """The function is abandoned and may still use its connection, so that is closed and not rolled back."""


class TransactionPlan(CompensablePlan):
    """If the reply to the commit is lost, the attempt's failure is written under the same revision as its success.
    The database keeps the first write of a revision and returns it, so a step that did commit counts as succeeded.
    Its outcome is therefore never unknown, though that of its fallback may be."""

    using: object = None

    async def call(self, step: Step) -> Any:
        while True:
            with suppress(RecordBlocked):  # nothing was committed, so no attempt is spent
                return await self._transact(step)
            await self.run.node.steps.until_unlocked(self.run.id, self.run.number)
            self.follow_with(self.current(step))

    async def _transact(self, step: Step) -> Any:
        run, node = self.run, self.run.node
        failure = None
        with suppress(_Rollback, _Disconnect):
            async with AsyncExitStack() as stack:
                try:
                    transaction = await stack.enter_async_context(
                        step_transaction(node.database, node.node_timeout, run.id, run.number, self.using)
                    )
                except InvalidArgument as error:
                    run.journal.misuse(blame(error, self.name))
                fn, args = self.fn, (transaction.argument, *self.args)
                if (thread := transaction.thread) is not None:
                    if is_async(fn):
                        run.journal.misuse(blame(WrongType(_NOT_ASYNC), self.name))
                    fn, args = thread.call, (fn, *args)
                try:
                    value = await self.invoke(fn, args)
                except Exception as error:
                    failure = error  # raised below, since context managers would run its code and may replace it
                    raise (_Disconnect if self.timed is not None and self.timed.abandoned else _Rollback) from None
                if current_step()._postponed:
                    raise _Rollback
                if not transaction.is_open:
                    raise permanent(
                        UsageError(f"step {self.name!r} ended its own transaction; leave that to bikesched")
                    )
                try:
                    write, _ = self.success(step, value)
                except SerializationError as error:
                    run.journal.misuse(error)
                answer = await transaction.record(node.steps, write, self.emitted(kept=True))
                if not was_stored(answer):
                    run.journal.apply(step, write, answer)
                    raise _Rollback
            run.journal.apply(step, write, answer)
        if failure is not None:
            raise failure
        return NOTHING
