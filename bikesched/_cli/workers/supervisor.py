"""Keeps worker processes running, for `--processes` and `--reload`."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import AsyncExitStack

from bikesched import Health
from bikesched._base.backoff import Backoff
from bikesched._cli.signals import exit_now, stop_on_signals, unless_stopped
from bikesched._cli.workers.probes import health_server
from bikesched._cli.workers.processes import WorkerProcess

logger = logging.getLogger("bikesched")

FIRST_PAUSE, LONGEST_PAUSE = 0.25, 10.0  # seconds before a process that died is replaced


class Supervisor:
    def __init__(
        self, application: str, options: Mapping[str, object], processes: int, probe_address: tuple[str, int] | None
    ) -> None:
        self._application = application
        self._options = options
        self._processes = processes
        self._probe_address = probe_address
        self._workers: dict[int, WorkerProcess] = {}

    def run(self) -> int:
        """Run until a signal arrives, and return 0. If a worker cannot start, return its exit code."""
        return asyncio.run(self._serve())

    async def _serve(self) -> int:
        stop = stop_on_signals(self._kill_and_exit)
        async with AsyncExitStack() as stack:
            if self._probe_address is not None:
                await stack.enter_async_context(health_server(self._probe_address, self._health))
            code = await unless_stopped(stop, self._run_workers())
        return code or 0

    async def _run_workers(self) -> int:
        tasks = [asyncio.create_task(self._keep_running(index)) for index in range(self._processes)]
        try:
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            logger.error("the worker could not start")
            return ended.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await asyncio.gather(*(worker.stop() for worker in self._workers.values()))

    async def _keep_running(self, index: int) -> int:
        """Replace a worker whenever it dies. Returns only if it fails before it was ever healthy."""
        backoff, was_healthy = Backoff(FIRST_PAUSE, LONGEST_PAUSE), False
        while True:
            began = time.monotonic()
            worker = self._workers[index] = await WorkerProcess.start(self._application, self._options)
            while not was_healthy and worker.process.returncode is None:
                was_healthy = (await worker.health()).ok
                await asyncio.sleep(0.1)
            code = await worker.process.wait()
            await worker.stop()
            if not was_healthy and code > 0:
                return code
            if time.monotonic() > began + LONGEST_PAUSE:
                backoff.reset()
            pause, how = backoff.next(), f"signal {-code}" if code < 0 else f"exit code {code}"
            logger.warning("process %d ended with %s; another starts in %g s", worker.process.pid, how, pause)
            await asyncio.sleep(pause)

    async def _health(self) -> Health:
        answers = await asyncio.gather(*(worker.health() for worker in self._workers.values()))
        reasons = [reason for health in answers for reason in health.reasons]
        if len(answers) < self._processes:
            reasons.append("the processes are still starting")
        return Health(not reasons, tuple(dict.fromkeys(reasons)))

    def _kill_and_exit(self) -> None:
        for worker in self._workers.values():
            worker.kill()
        exit_now()
