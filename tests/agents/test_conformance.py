"""pydantic-ai's own suite for durable engines. No case is declared limited, refused or broken, and none is skipped."""

from functools import partial
from uuid import uuid4

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

from bikesched import Bikesched
from bikesched.contrib.pydantic_ai import BikeschedDurability
from tests.steps.helpers import PATIENCE
from tests.support.nodes import QUICK
from tests.support.waiting import until


class Engine:
    """The handler waits after the agent's run. To recover is to wake it, or to retry it from one of its steps.

    The node is started anew each time, on whichever event loop runs the test.
    """

    name = "bikesched"

    def __init__(self, dsn):
        self.node = Bikesched(dsn)
        self.output = None

    def durability(self):
        return BikeschedDurability()

    async def run(self, agent, prompt):
        @self.node.handler(uuid4().hex, retry=QUICK)
        async def handler(job):
            try:
                self.output = (await agent.run(prompt)).output
            except Exception as error:
                self.output = error
            await job.wait_for_event("recover", "recover", job.id)

        async with self.node:
            handle = await self.node.schedule(handler)
            await until(partial(awaits_recovery, handle))
            return await self.record_of(handle)

    async def recover(self, run, *, after=None):
        async with self.node:
            handle, self.output = self.node.job(run.id), None
            if after is not None:
                assert await handle.retry(from_step=run.units[after])
            await self.node.publish("recover", run.id)
            await handle.result(PATIENCE)
            return await self.record_of(handle)

    async def record_of(self, handle):
        steps = [step for step in (await handle.info()).steps if step.name != "recover"]
        units, failed = ([step.name for step in steps if step.state == state] for state in ("succeeded", "failed"))
        assert units
        return EngineRun(str(handle.id), self.output, units, failed=failed)


async def awaits_recovery(handle):
    info = await handle.info()
    return info.state == "waiting" and "recover" in [step.name for step in info.steps]


class TestConformance(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def engine(self, dsn, monkeypatch):
        monkeypatch.setenv("PYDANTIC_AI_REQUIRE_CONFORMANCE_EXTRAS", "1")
        return Engine(dsn)
