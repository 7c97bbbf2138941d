"""Whatever happens to a job, a reader who reconnects at random ends with the items of the attempts that count."""

import asyncio
from contextlib import suppress
from random import Random

import asyncpg
import pytest

from bikesched import JobCancelled, Retracted
from tests.steps.helpers import PATIENCE
from tests.streams.narration import Listener, fault_in, narrate, plot
from tests.streams.reading import read, story
from tests.support.nodes import QUICK

JOBS = 20
# The job goes back in line behind its node's back, which leaves its run going as on a node that was taken for dead.
TAKE_AWAY = """SELECT bikesched_enqueue(ARRAY[id])
               FROM (SELECT id FROM bikesched_jobs WHERE id = $1 AND node_id IS NOT NULL FOR UPDATE) job"""


@pytest.mark.parametrize("seed", [1, 2])
async def test_a_reader_ends_with_exactly_the_items_that_count(make_node, producer, dsn, seed):
    workers = [make_node(shutdown_timeout=0, slots=JOBS // 2) for _ in range(2)]
    other_reader = make_node(work=False)
    for worker in workers:
        worker.handler("narrator", retry=QUICK)(narrate)
    await asyncio.gather(*(node.start() for node in (*workers, other_reader)))

    async def restart_workers(random):
        for _ in range(3):
            await asyncio.sleep(random.uniform(0.02, 0.1))
            await (worker := random.choice(workers)).stop()
            await worker.start()

    async def disturb(handle, random, pool):
        for _ in range(random.randint(0, 3)):
            await asyncio.sleep(random.uniform(0, 0.08))
            match random.choice(["zombie", "cancel", "redo"]):
                case "zombie":
                    await pool.execute(TAKE_AWAY, handle.id)
                case "cancel" if await handle.cancel():
                    with suppress(JobCancelled):
                        await handle.result(PATIENCE)
                    assert await handle.retry()
                case "redo":
                    await handle.result(PATIENCE)
                    steps = [step.name for step in (await handle.info()).steps if step.kind == "emit"]
                    assert await handle.retry(from_step=random.choice(["step-0-0", *steps]))
        return await handle.result(PATIENCE)

    async def one_job(random, pool):
        handle, listener = await producer.schedule("narrator", plot(random)), Listener(Random(random.random()))
        disturbed = asyncio.create_task(disturb(handle, Random(random.random()), pool))
        while True:
            over = disturbed.done()
            await listener.listen(lambda: random.choice([producer, other_reader]).job(handle.id))
            if over:
                break
            await asyncio.wait([disturbed], timeout=0.02)
        assert fault_in(listener.values, await disturbed) is None
        assert story(await read(handle)) == listener.values
        return sum(isinstance(entry, Retracted) for entry in listener.entries)

    async with asyncio.timeout(3 * PATIENCE), asyncpg.create_pool(dsn, min_size=1, max_size=2) as pool:
        jobs = [one_job(Random(f"{seed} {n}"), pool) for n in range(JOBS)]
        _, *retractions = await asyncio.gather(restart_workers(Random(seed)), *jobs)
    assert sum(retractions) > 0
