"""A recurring job that two nodes both declare. Each tick runs on one of them, and ticks go on when one stops.

Run it as a script. It uses the database in BIKESCHED_DSN, or else an embedded one in the temp folder.
"""

import asyncio
import os
import tempfile

from bikesched import Bikesched, Embedded, FixedRate, Job

DATABASE = os.environ.get("BIKESCHED_DSN") or Embedded(f"{tempfile.gettempdir()}/bikesched-examples")


def make_node(name: str, ticks: asyncio.Queue[tuple[int, str]]) -> Bikesched:
    """In production these are two processes that run the same code. Neither needs to be the leader."""
    node = Bikesched(DATABASE, node_name=name)

    @node.handler("refresh-prices", recurrence=FixedRate(0.5))
    async def refresh_prices(job: Job[None]) -> None:
        assert job.occurrence is not None
        ticks.put_nowait((job.occurrence.number, name))

    return node


async def main() -> None:
    ticks: asyncio.Queue[tuple[int, str]] = asyncio.Queue()

    async def show(count: int) -> None:
        for _ in range(count):
            print("tick {} ran on {}".format(*await ticks.get()))

    async with make_node("east", ticks):
        async with make_node("west", ticks):
            await show(2)
        print("west has stopped")
        await show(2)


if __name__ == "__main__":
    asyncio.run(main())
