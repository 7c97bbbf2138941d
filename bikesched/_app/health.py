"""Whether a node can do its work."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from bikesched._base.errors import BikeschedError
from bikesched._base.wording import plural
from bikesched._node.node import Node
from bikesched._store.diagnostics import ping

PROBE_TIMEOUT = 2.0  # In seconds. A health check must answer even while the database does not.


@dataclass(frozen=True, slots=True)
class Health:
    """What `bikesched.health()` returns. It is true when `ok`.

    Attributes:
        ok: Whether the node is started and reaches its tables, and its work is making progress.
        reasons: A sentence for each thing that is wrong. A `listen_dsn` that cannot be reached leaves `ok` true.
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
    reasons = tuple(filter(None, [await _database_problem(node), _worker_problem(node), *node.setbacks()]))
    # A node still works if it cannot listen, has abandoned a thread, lacks a key, has no free slot, or meets a lock.
    slot_problem = None if node.worker is None else node.worker.waiting_slots.problem()
    lesser = (
        node.listener.problem,
        _thread_problem(node),
        node.key_problem,
        slot_problem,
        node.context.limits.store.problem,
    )
    return Health(not reasons, (*reasons, *filter(None, lesser)))


async def _database_problem(node: Node) -> str | None:
    try:
        async with asyncio.timeout(PROBE_TIMEOUT):
            try:
                await ping(node.database)
            except ConnectionError:  # An idle connection may have died in an earlier outage, so try a new one.
                await ping(node.database)
    except TimeoutError:
        return f"the database gave no answer within {PROBE_TIMEOUT:g} s"
    except BikeschedError as error:
        return str(error)
    return None


def _worker_problem(node: Node) -> str | None:
    if node.stopping:
        return "the node is stopping"
    if node.cut_off:
        return "no heartbeat has reached the database for too long, so the node claims nothing"
    return None


def _thread_problem(node: Node) -> str | None:
    if not (threads := list(node.context.executor.threads.abandoned.copy())):
        return None
    job_id, step, _ = threads[0]
    return f"{plural(len(threads), 'abandoned thread')} still running, the oldest in step {step!r} of job {job_id}"
