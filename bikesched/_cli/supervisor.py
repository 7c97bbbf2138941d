"""Keeps worker processes running, for `--processes` and `--reload`."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import AsyncExitStack

import typer

from bikesched import Health
from bikesched._cli.probes import health_server
from bikesched._cli.processes import WorkerProcess
from bikesched._cli.stopping import exit_now, stop_on_signals, unless_stopped

logger = logging.getLogger("bikesched")

FIRST_PAUSE, LONGEST_PAUSE = 0.25, 10.0  # seconds before a process that died is replaced


class Supervisor:
    def __init__(self, application: str, options: Mapping[str, object], processes: int, reload: bool) -> None:
        self._application = application
        self._options = options
        self._processes = processes
        self._reload = reload
        self._workers: dict[int, WorkerProcess] = {}

    async def run(self, address: tuple[str, int] | None) -> None:
        stop = stop_on_signals(self._give_up)
        async with AsyncExitStack() as stack:
            if address is not None:
                await stack.enter_async_context(health_server(address, self._health))
            code = await unless_stopped(stop, self._reloading() if self._reload else self._run_all())
        if code:
            raise typer.Exit(code)

    async def _reloading(self) -> None:
        from watchfiles import PythonFilter, awatch

        logging.getLogger("watchfiles").setLevel(logging.WARNING)
        generation = asyncio.create_task(self._run_all())
        try:
            async for changes in awatch(".", watch_filter=PythonFilter()):
                logger.info("reloading, as %s has changed", min(path for _, path in changes))
                await _cancel(generation)
                generation = asyncio.create_task(self._run_all())
        finally:
            await _cancel(generation)

    async def _run_all(self) -> int:
        """Returns only if a process could not start, with that one's exit code."""
        keepers = [asyncio.create_task(self._keep(place)) for place in range(self._processes)]
        try:
            ended, _ = await asyncio.wait(keepers, return_when=asyncio.FIRST_COMPLETED)
            logger.error("the worker could not start%s", "; waiting for a change" if self._reload else "")
            return ended.pop().result()
        finally:
            await _cancel(*keepers)
            await asyncio.gather(*(worker.stop() for worker in self._workers.values()))

    async def _keep(self, place: int) -> int:
        pause, has_worked = FIRST_PAUSE, False
        while True:
            began = time.monotonic()
            worker = self._workers[place] = await WorkerProcess.start(self._application, self._options)
            while not has_worked and worker.process.returncode is None:
                has_worked = (await worker.health()).ok
                await asyncio.sleep(0.1)
            code = await worker.process.wait()
            await worker.stop()
            if not has_worked and code > 0:
                return code
            pause = FIRST_PAUSE if time.monotonic() > began + LONGEST_PAUSE else min(pause * 2, LONGEST_PAUSE)
            how = f"signal {-code}" if code < 0 else f"exit code {code}"
            logger.warning("process %d ended with %s; another starts in %g s", worker.process.pid, how, pause)
            await asyncio.sleep(pause)

    async def _health(self) -> Health:
        answers = await asyncio.gather(*(worker.health() for worker in self._workers.values()))
        reasons = [reason for health in answers for reason in health.reasons]
        if len(answers) < self._processes:
            reasons.append("the processes are still starting")
        return Health(not reasons, tuple(dict.fromkeys(reasons)))

    def _give_up(self) -> None:
        for worker in self._workers.values():
            worker.kill()
        exit_now()


async def _cancel(*tasks: asyncio.Task[int]) -> None:
    """Each is cancelled only once, so that a signal during a reload does not cut the draining short."""
    for task in tasks:
        if not task.cancelling():
            task.cancel()
    await asyncio.wait(tasks)
