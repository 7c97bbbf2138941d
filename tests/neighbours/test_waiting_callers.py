"""A call that waits for one locked row says nothing about the health of its node."""

import asyncio

import pytest

from bikesched import DatabaseError, Job
from tests.neighbours.locking import holding
from tests.support.nodes import ONCE, reaches


@pytest.mark.parametrize("verb", ["retry", "pause", "resume"])
async def test_a_call_that_waits_for_a_lock_is_no_failing_loop(make_node, dsn, caplog, verb):
    async with make_node(statement_timeout=1) as node:

        @node.handler("fails", retry=ONCE)
        async def fails(job: Job[None]) -> None:
            raise ValueError

        await reaches(handle := await node.schedule("fails"), "failed")
        await (queue := node.queue("other")).pause()
        async with holding(dsn, "SELECT FROM bikesched_jobs, bikesched_paused_queues FOR UPDATE"):
            with pytest.raises(DatabaseError, match="held by another transaction"):
                await asyncio.wait_for(getattr(handle if verb == "retry" else queue, verb)(), 20)
    assert "lock timeout" not in caplog.text
