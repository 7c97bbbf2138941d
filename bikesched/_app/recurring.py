"""A handle on one recurrence."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, Unpack, overload

from bikesched._base.arguments import Key, key_of
from bikesched._model.audit import Call
from bikesched._model.recurring import NewRecurrence, RecurringInfo, Timing
from bikesched._model.typed import RecurringOptions, TypedJob, refuse_unknown
from bikesched._node.node import Node
from bikesched._recurrence.rules import Recurrence
from bikesched._store.callers import CallersConnection
from bikesched._store.recurrences import Action

P = TypeVar("P")


class Recurring:
    """What `bikesched.recurring(id)` returns. The methods that return a bool say whether there is such a recurrence.

    `admin.audit()` names the `actor`, by default this node. A call that repeats an earlier one's `token` does nothing.

    Attributes:
        id: The recurrence's id.
    """

    def __init__(self, node: Callable[[], Node], recurrence_id: Key) -> None:
        self.id = key_of(recurrence_id, "id")
        self._node = node

    def __repr__(self) -> str:
        return f"<Recurring {self.id!r}>"

    @overload
    async def set(
        self,
        job: TypedJob[None, Any],
        recurrence: Recurrence,
        *,
        connection: CallersConnection | None = None,
        actor: str | None = None,
        **options: Unpack[RecurringOptions],
    ) -> None: ...
    @overload
    async def set(
        self,
        job: TypedJob[P, Any],
        recurrence: Recurrence,
        payload: P,
        *,
        connection: CallersConnection | None = None,
        actor: str | None = None,
        **options: Unpack[RecurringOptions],
    ) -> None: ...
    @overload
    async def set(
        self,
        job: str,
        recurrence: Recurrence,
        payload: object = None,
        *,
        connection: CallersConnection | None = None,
        actor: str | None = None,
        **options: Unpack[RecurringOptions],
    ) -> None: ...
    async def set(
        self,
        job: object,
        recurrence: Recurrence,
        payload: object = None,
        *,
        connection: object = None,
        actor: str | None = None,
        **options: Any,
    ) -> None:
        """Create the recurrence, or replace it. Setting what is there already changes nothing.

        Each occurrence gets the options `queue`, `priority`, `attempts`, `run_timeout`, `reference`, `group`,
        `start_within` and `metadata`, as in `schedule`.

        Args:
            missed: What becomes of ticks that could not run on time: "skip" them, run "once" (the default), or "all".
            first_at: When the first occurrence is due. None: at the rule's first time from now.
            until: No tick after this time runs.
            limit: How many ticks run.
            connection: Make this part of that connection's transaction.
        """
        refuse_unknown(options, RecurringOptions)
        node, timing = self._node(), Timing.take(recurrence, options)
        new = NewRecurrence.build(node.context.builder, self.id, timing, job, payload, options)
        await node.store.recurrences.set(replace(new, actor=Call.of(actor, node.context.node_name).actor), connection)

    async def info(self) -> RecurringInfo | None:
        """Its current state, or None if there is no such recurrence."""
        page = await self._node().store.recurrences.page(self.id, None, 1)
        return page[0] if page and page[0].id == self.id else None

    async def pause(self, *, actor: str | None = None, token: Key | None = None) -> bool:
        """Start no more occurrences until `resume`. One that is live goes on."""
        return await self._control("pause", actor, token)

    async def resume(self, *, actor: str | None = None, token: Key | None = None) -> bool:
        """Undo `pause`. The ticks that passed meanwhile count as missed."""
        return await self._control("resume", actor, token)

    async def run_now(self, *, actor: str | None = None, token: Key | None = None) -> bool:
        """Run one extra occurrence, even while paused or finished: now, or when the live one ends."""
        return await self._control("run_now", actor, token)

    async def delete(self, *, actor: str | None = None, token: Key | None = None) -> bool:
        """Remove it. A live occurrence goes on. One declared on a handler returns when a node starts."""
        return await self._control("delete", actor, token)

    async def _control(self, action: Action, actor: str | None, token: Key | None) -> bool:
        node = self._node()
        call = Call.of(actor, node.context.node_name, token, "recurrence", action, self.id)
        return await node.store.recurrences.control(self.id, action, call)
