"""Faults of the nodes' processes."""

import asyncio

from tests.support.waiting import until

NODES = 5
VICTIMS = 3  # the most at once, so that a node is always left to take over


async def kills(trial):
    """kill -9 and SIGSTOP at random moments, under a flood of plain jobs."""
    random, count = trial.random, trial.scaled(200, least=6)
    faults = [random.choice(["kill", "kill", "kill", "blink", "sleep"]) for _ in range(count)]

    async def strike(stage, healthy):
        while faults:
            fault, node = faults.pop(), healthy.pop(random.randrange(len(healthy)))
            if fault == "kill":
                node.kill()
                await node.start()
            else:
                timeouts = random.uniform(1.1, 1.5) if fault == "sleep" else random.uniform(0.05, 1)
                await node.pause(asyncio.sleep(timeouts * stage.node_timeout))
            healthy.append(node)
            await asyncio.sleep(random.uniform(0, 0.8))

    async with trial.stage(nodes=NODES) as stage, asyncio.TaskGroup() as tasks:
        healthy = list(stage.nodes)
        tasks.create_task(stage.traffic.flood(trial.scaled(300_000), over=count * 0.4))
        for _ in range(VICTIMS):
            tasks.create_task(strike(stage, healthy))


async def zombie(trial):
    """A node is stopped until others have finished its jobs, one of them inside a transaction, and then wakes up."""
    async with trial.stage() as stage:
        await outlive(stage, "held")
        await outlive(stage, "held_transaction")


async def outlive(stage, name):
    handle, node, release = await stage.hold(name)

    async def finish_elsewhere():
        await until(lambda: len(stage.holders(handle)) > 1, 30)
        release()
        await stage.traffic.result(handle, 30)

    await node.pause(finish_elsewhere())
    await stage.round_trip(node)


async def rolling_restart(trial):
    """Each node is replaced in turn by the other version of the handlers, there and back."""
    async with trial.stage() as stage:
        for version in [2, 1] * trial.scaled(2, least=0) + [2]:
            await stage.traffic.many("novel", 20)  # only version 2 has its handler
            for node in stage.nodes:
                await node.stop()
                node.version = version
                await node.start()
                await asyncio.sleep(trial.random.uniform(0.1, 0.4))
        async with stage.connection() as connection:
            if charged := await connection.fetchval("SELECT count(*) FROM bikesched_jobs WHERE attempt > 1"):
                trial.report.violation("attempts", f"the restarts cost {charged} jobs an attempt")
