"""The demo's worker processes."""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from bikesched._cli.failures import Failure
from bikesched._cli.output import say
from bikesched._cli.workers.processes import WorkerProcess

EAST, WEST = "east", "west"


@asynccontextmanager
async def running_workers(application: str, dsn: str) -> AsyncIterator[dict[str, WorkerProcess]]:
    """Yields the workers once all are ready. Their log is shown only if the demo fails."""
    os.environ["BIKESCHED_DSN"] = dsn
    workers: dict[str, WorkerProcess] = {}
    with tempfile.TemporaryFile("a+") as log:
        try:
            for name in (EAST, WEST):
                workers[name] = await WorkerProcess.start(application, {"node_name": name}, log.fileno())
            for name, worker in workers.items():
                while not await worker.health():
                    if worker.process.returncode is not None:
                        raise Failure(f"{name} did not start")
                    await asyncio.sleep(0.05)
            ready = " and ".join(f"{name} (pid {worker.process.pid})" for name, worker in workers.items())
            say(f"Two worker processes are ready: {ready}.", "dim")
            yield workers
        except Failure as failure:
            log.seek(0)
            raise Failure(f"{failure}. The workers' log:\n{log.read()}") from None
        finally:
            for worker in workers.values():
                worker.kill()  # their database is about to be deleted, so there is nothing to save
            await asyncio.gather(*(worker.stop() for worker in workers.values()))
