"""A handle on one queue."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime

from bikesched._base.arguments import Duration, Key, name_of, reason_of, seconds_or_moment
from bikesched._model.audit import Call
from bikesched._node.node import Node
from bikesched._store.queues import pause_queue, resume_queue


class Queue:
    """What `bikesched.queue(name)` returns. Queues need no creating.

    `admin.audit()` names the `actor`, by default this node. A call that repeats an earlier one's `token` does nothing.

    Attributes:
        name: The queue's name.
    """

    def __init__(self, node: Callable[[], Node], name: str) -> None:
        self.name = name_of(name, "name")
        self._node = node

    async def pause(
        self,
        until: datetime | Duration | None = None,
        *,
        actor: str | None = None,
        reason: str | None = None,
        token: Key | None = None,
    ) -> None:
        """Start no job of this queue on any node, until `resume` or that time. Those that are running go on."""
        end = None if until is None else seconds_or_moment(until, "until")
        moment, seconds = (end, None) if isinstance(end, datetime) else (None, end)
        await pause_queue(
            self._node().store, self._call("pause", actor, token), self.name, moment, seconds, reason_of(reason)
        )

    async def resume(self, *, actor: str | None = None, token: Key | None = None) -> None:
        """Undo `pause`."""
        await resume_queue(self._node().store, self._call("resume", actor, token), self.name)

    def _call(self, action: str, actor: str | None, token: Key | None) -> Call:
        return Call.of(actor, self._node().context.node_name, token, "queue", action, self.name)
