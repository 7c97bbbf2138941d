"""A handle on one queue."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime

from bikesched._base.arguments import Duration, name_of, seconds_or_moment
from bikesched._node.node import Node
from bikesched._store.queues import pause_queue, resume_queue


class Queue:
    """What `bikesched.queue(name)` returns. Queues need no creating.

    Attributes:
        name: The queue's name.
    """

    def __init__(self, node: Callable[[], Node], name: str) -> None:
        self.name = name_of(name, "name")
        self._node = node

    async def pause(self, until: datetime | Duration | None = None) -> None:
        """Start no job of this queue on any node, until `resume` or that time. Those that are running go on."""
        end = None if until is None else seconds_or_moment(until, "until")
        moment, seconds = (end, None) if isinstance(end, datetime) else (None, end)
        await pause_queue(self._node().store, self.name, moment, seconds)

    async def resume(self) -> None:
        """Undo `pause`."""
        await resume_queue(self._node().store, self.name)
