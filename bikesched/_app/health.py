"""Whether a node can do its work."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from bikesched._base.errors import BikeschedError
from bikesched._node.node import Node

PATIENCE = 2.0  # seconds: a probe must get its answer, also while the database gives none


@dataclass(frozen=True, slots=True)
class Health:
    """What `bikesched.health()` returns. It is true when `ok`.

    Attributes:
        ok: Whether the node is started and reaches its tables, and, if it works, is free to claim jobs.
        reasons: A sentence for each thing that is wrong.
    """

    ok: bool
    reasons: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.ok


async def check_health(started_node: Callable[[], Node]) -> Health:
    try:
        node = started_node()
    except BikeschedError as error:
        return Health(False, (str(error),))
    reasons = tuple(filter(None, [await _database_trouble(node), _worker_trouble(node)]))
    return Health(not reasons, reasons)


async def _database_trouble(node: Node) -> str | None:
    async def probe() -> None:
        await node.database.for_callers.run(lambda session: session.fetch("schema_version"), deadline=0)

    try:
        async with asyncio.timeout(PATIENCE):
            try:
                await probe()
            except ConnectionError:  # an idle connection may have died in an outage that is over
                await probe()
    except TimeoutError:
        return f"the database gave no answer within {PATIENCE:g} s"
    except BikeschedError as error:
        return str(error)
    return None


def _worker_trouble(node: Node) -> str | None:
    if node.context.stopping:
        return "the node is stopping"
    if node.worker is not None and not node.worker.heartbeat.lease_holds():
        return "no heartbeat has reached the database for too long, so the node claims nothing"
    return None
