"""A step gets no second key from a deploy that changes only the table from which its name comes."""

import pytest

from bikesched import current_step
from tests.steps.deploys import Interruption, World, interrupt, state_of, version


class Client:
    def __init__(self):
        self.keys, self.interruption = [], Interruption()

    async def charge(self) -> None:
        self.keys.append(current_step().key)
        await self.interruption.hang_once()


class Gateway:
    def __init__(self, client):
        self.client = client

    async def pay(self) -> None:
        await self.client.charge()


async def pay_with(client) -> None:
    await client.charge()


@pytest.mark.parametrize("way", ["attribute", "argument", "name equal to its key"])
async def test_a_step_that_was_interrupted(bikesched_harness, way):
    client = Client()
    calls = {"attribute": (Gateway(client).pay,), "argument": (pay_with, client)}
    call = calls.get(way, (client.charge,))

    def app(names):
        async def handler(job):
            await job.step(names["payment"], *call)

        return version(handler)

    harness = await bikesched_harness(app({"payment": "first" if way in calls else "payment"}))
    await interrupt(harness, client.interruption, crash=True)
    await harness.deploy(app({"payment": "second"}))
    await harness.advance(60)
    assert (len(await harness.held()), len(client.keys)) == (1, 1)


@pytest.mark.parametrize("table", [lambda name: {name: 1}, lambda name: [name]])
async def test_a_step_that_came_before_an_error(bikesched_harness, table):
    def app(name):
        names = table(name)

        async def handler(job):
            for each in names:
                await world.step(job, each)
            if job.attempt == 1:
                raise OSError

        return version(handler)

    world = World()
    harness = await bikesched_harness(old := app("charge"))
    handle = await old.schedule("job")
    await harness.settle()
    await harness.deploy(app("charge-card"))
    await harness.advance(60)
    assert (len(await harness.held()), world) == (1, ["charge"])
    await harness.deploy(app("charge"))
    assert (await state_of(handle), world) == ("succeeded", ["charge"])
