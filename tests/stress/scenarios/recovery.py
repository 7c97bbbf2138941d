"""Generated handlers that go wrong and are mended by hand."""

import logging

from tests.recovery.model import story, world

ROUND = 60


async def recovery(trial):
    """600 generated orders meet crashes, timeouts, cancels, retries and deploys. A provider's ledger judges them."""
    first = trial.random.randrange(10**6)
    seeds = range(first, first + trial.scaled(600))
    logging.disable(logging.ERROR)  # nearly every order fails on purpose
    try:
        async with world(trial.postgres.dsn("postgres")) as play:
            for start in range(0, len(seeds), ROUND):
                for order in await play(seeds[start : start + ROUND]):
                    trial.report.violation("ledger", story(order))
    finally:
        logging.disable(logging.NOTSET)
    trial.report.jobs += len(seeds)
