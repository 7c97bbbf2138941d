"""A process that runs conversations until it is killed."""

import asyncio
import sys
from pathlib import Path

from bikesched import Bikesched
from tests.stress.conversations import converse
from tests.stress.ledger import Ledger


async def main(dsn, folder):
    node, ledger = Bikesched(dsn, node_timeout=1.5, poll_interval=0.5), Ledger(Path(folder))

    @node.handler("conversation")
    async def conversation(job):
        await converse(job, ledger)

    async with node:
        print("ready")
        await asyncio.Event().wait()


asyncio.run(main(*sys.argv[1:]))
