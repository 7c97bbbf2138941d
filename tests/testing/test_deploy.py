"""Deploying another version of the handlers in mid-test."""

import pytest

from bikesched import Bikesched, InvalidArgument, WrongType
from tests.steps.deploys import MONTH, World, subscription


def test_a_blocking_harness_deploys_and_rolls_back(bikesched_sync_harness):
    world = World()
    old, new = subscription(world), subscription(world, "plain")
    harness = bikesched_sync_harness(old)
    handle = old.sync.schedule("job")
    harness.settle()
    harness.deploy(new)
    harness.advance(100 * MONTH)
    assert harness.bikesched is new and [job.id for job in harness.held()] == [handle.id]
    harness.deploy(old)
    assert (harness.held(), world) == ([], ["charge-0", "charge-1"])


async def test_what_cannot_be_deployed_leaves_the_harness_working(bikesched_harness):
    world = World()
    harness = await bikesched_harness(app := subscription(world))
    with pytest.raises(WrongType):
        await harness.deploy("shop:bikesched")
    with pytest.raises(InvalidArgument, match="same schema"):
        await harness.deploy(Bikesched(schema="other"))
    await app.schedule("job")
    await harness.settle()
    assert world == ["charge-0"]
