import asyncio

from tests.support.waiting import until


class Gated:
    """A handler that notes each payload as it starts, and then stays until the test lets it go."""

    def __init__(self, node, name="job", **options):
        self.started = []
        self.running = 0
        self.most = 0
        self._gate = asyncio.Semaphore(0)
        node.handler(name, **options)(self._run)

    async def _run(self, job):
        self.started.append(job.payload)
        self.running += 1
        self.most = max(self.most, self.running)
        try:
            await self._gate.acquire()
        finally:
            self.running -= 1

    def release(self, count=100_000):
        for _ in range(count):
            self._gate.release()

    async def has_started(self, count):
        await until(lambda: len(self.started) >= count)
        return self.started


def with_witness(node):
    """Returns a function that runs a job through all services, by when any job that could start has started."""

    @node.handler("witness", queue="witness", priority=-1000, group_concurrency=1)
    async def witness(job):
        pass

    async def settle():
        await (await node.schedule(witness, None, group="g", delay=0.02)).result(20)

    return settle


async def results(handles):
    return await asyncio.gather(*(handle.result(60) for handle in handles))
