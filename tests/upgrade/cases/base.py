import asyncio
from typing import ClassVar

from bikesched import Bikesched, Job, PermanentError, Retry, UsageError, current_step
from tests.support.waiting import until
from tests.upgrade import ledger

HOUR = 3600
HOURLY = Retry(attempts=3, delay=HOUR, factor=1, jitter=0)

node = Bikesched(node_timeout=4 if ledger.RELEASE == "old" else 30)  # the test waits out the killed node's timeout
CASES = []


class Case:
    """A handler named after its class, and what becomes of its jobs. The test calls, in this order:

    1. `begin`, on a 0.1 worker, which is then killed.
    2. `while_down`, on a 0.1 process that runs no jobs.
    3. `resume`, after the upgrade, once all that could run has run.
    4. `check`, a month later.

    Attributes:
        at_once: The calls that the new release must make before `resume`, in order, and no others.
        later: Those that it must make after it.
        new_keys: Calls that must get a new key. Any other that both releases make must keep its key.
        any_keys: Calls for which 0.1 and later releases need not agree on whether the key stays.
        outcome: The result of the case's first job, or its final state if it does not succeed.
    """

    options: ClassVar = {}
    at_once = later = new_keys = any_keys = ()
    outcome = None

    def __init_subclass__(cls):
        CASES.append(cls())

    def __init__(self):
        self.name = type(self).__name__
        self.job = node.handler(self.name, **self.options)(self.handler)

    async def handler(self, job: Job[None]) -> str:
        return await self.do("run")

    async def begin(self):
        await node.schedule(self.job)
        await self.reaches("waiting")

    async def while_down(self):
        pass

    async def resume(self):
        pass

    async def check(self):
        handle = await self.first()
        state = (await handle.info()).state
        assert (await handle.result() if state == "succeeded" else state) == self.outcome

    # Calls to the outside world. Each is written to the ledger, by default under the name of its step.

    async def do(self, name=None) -> str:
        try:
            name, key = name or current_step().name, current_step().key
        except UsageError:  # not in a step
            key = None
        ledger.record(self.name, name, key)
        return f"{name} by {ledger.RELEASE}"

    async def raise_if_old(self, name=None) -> str:
        result = await self.do(name)
        if ledger.RELEASE == "old":
            raise ConnectionError("the provider is busy")
        return result

    async def refuse_if_old(self, name=None) -> str:
        result = await self.do(name)
        if ledger.RELEASE == "old":
            raise PermanentError("the provider refuses")
        return result

    async def hang_if_old(self, name=None) -> str:
        result = await self.do(name)
        if ledger.RELEASE == "old":
            await asyncio.Event().wait()
        return result

    async def undo(self, result: str) -> None:
        await self.do(f"undo {result}")

    # Looking at the case's jobs.

    def calls(self, release):
        return [call.name for call in ledger.calls(self.name, release)]

    async def has_called(self, name, times=1):
        await until(lambda: self.calls("old").count(name) >= times)

    async def infos(self):
        """Oldest first."""
        return (await node.admin.jobs(name=self.name)).items[::-1]

    async def first(self):
        return node.job((await self.infos())[0].id, self.job)

    async def reaches(self, *states):
        """Wait until the case's jobs are in these states, in any order."""

        async def arrived():
            return sorted(info.state for info in await self.infos()) == sorted(states)

        await until(arrived)

    async def until_first(self, predicate):
        """Wait until the first job's `JobInfo` satisfies `predicate`."""
        handle = await self.first()

        async def holds():
            return predicate(await handle.info())

        await until(holds)
