"""Generated handlers against a provider's ledger. BIKESCHED_TEST_SEEDS=0:2000 runs more of them."""

import os

import pytest

from tests.recovery.model import story, world
from tests.recovery.mutations import MUTATIONS, seeds_that_notice

SEEDS = range(*map(int, os.environ.get("BIKESCHED_TEST_SEEDS", "0:60").split(":")))
ROUND = 60


@pytest.mark.parametrize("seeds", [SEEDS[n : n + ROUND] for n in range(0, len(SEEDS), ROUND)], ids=str)
async def test_the_ledger_stays_right(dsn, seeds):
    async with world(dsn) as play:
        faulty = await play(seeds)
    assert not faulty, "\n".join(map(story, faulty))


@pytest.mark.parametrize("name", MUTATIONS)
async def test_the_model_notices_when(dsn, name):
    assert await seeds_that_notice(dsn, MUTATIONS[name], most_seeds=200)
