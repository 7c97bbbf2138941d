"""A job whose undoing takes longer than a delete waits."""

import asyncio

from bikesched._store import bulk_actions
from tests.support.nodes import reaches


async def slow_to_undo(node, monkeypatch):
    """Returns a waiting job's handle, and the event that lets its compensation end."""
    monkeypatch.setattr(bulk_actions, "UNWINDING_TIMEOUT", 0.05)
    refunded = asyncio.Event()

    async def refund(_):
        await refunded.wait()

    @node.handler("order")
    async def order(job):
        await job.step("charge", lambda: None, compensate=refund)
        await job.sleep("rest", 3600)

    handle = await node.schedule(order)
    await reaches(handle, "waiting")
    return handle, refunded
