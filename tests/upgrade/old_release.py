"""The two processes that run on release 0.1. `worker` starts the jobs and waits to be killed; `producer` follows it."""

import asyncio
import inspect
import json
import sys
from pathlib import Path

from tests.upgrade import ledger
from tests.upgrade.cases import CASES, node
from tests.upgrade.snapshot import snapshot


async def worker():
    async with node:
        await asyncio.gather(*(case.begin() for case in CASES))
        print("all jobs are in mid-flight")
        await asyncio.Event().wait()


async def producer():
    await node.start(work=False)
    await asyncio.gather(*(case.while_down() for case in CASES))
    (ledger.folder() / "snapshot").write_text(json.dumps(await snapshot(node)))
    await node.stop()


if __name__ == "__main__":
    assert Path(inspect.getfile(type(node))).is_relative_to(Path.cwd()), "this is not the package of release 0.1"
    asyncio.run({"worker": worker, "producer": producer}[sys.argv[1]]())
