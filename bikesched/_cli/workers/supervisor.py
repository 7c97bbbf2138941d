"""Keeps worker processes running: it replaces any that dies, or that is killed because it has stalled."""

import asyncio
import logging
import signal
import time
from collections.abc import Mapping
from contextlib import AsyncExitStack

from bikesched import Health
from bikesched._base.backoff import Backoff
from bikesched._cli.failures import ExitCode
from bikesched._cli.signals import exit_now, stop_on_signals, unless_stopped
from bikesched._cli.workers.probes import health_server
from bikesched._cli.workers.processes import NODE_ENDED, WorkerProcess

logger = logging.getLogger("bikesched")

FIRST_PAUSE, LONGEST_PAUSE = 0.25, 2.0  # seconds before a process that died is replaced
STEADY_AFTER = 10.0  # seconds of life, after which a process's death starts a new count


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
        """Run until a signal arrives, or a worker cannot start. Returns the exit code."""
        return asyncio.run(self._serve())

    async def _serve(self) -> int:
        stop = stop_on_signals(self._kill_and_exit)
        async with AsyncExitStack() as stack:
            if self._probe_address is not None:
                await stack.enter_async_context(health_server(self._probe_address, self._health))
            try:
                code = await unless_stopped(stop, self._run_workers())
            finally:
                drained = await self._stop_workers()
        return code or (0 if drained else ExitCode.FAILED)

    async def _run_workers(self) -> int:
        tasks = [asyncio.create_task(self._keep_running(index)) for index in range(self._processes)]
        try:
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return ended.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _stop_workers(self) -> bool:
        """Returns whether all that were running stopped in good order."""
        running = [worker.process for worker in self._workers.values() if worker.process.returncode is None]
        await asyncio.gather(*(worker.stop() for worker in self._workers.values()))
        return all(process.returncode in (0, -signal.SIGTERM) for process in running)

    async def _keep_running(self, index: int) -> int:
        """Replace a worker whenever it dies. Returns if it fails before it ever started, or the only node stops."""
        backoff, has_started = Backoff(FIRST_PAUSE, LONGEST_PAUSE), False
        while True:
            began = time.monotonic()
            worker = self._workers[index] = await WorkerProcess.start(self._application, self._options)
            code = await worker.process.wait()
            await worker.stop()
            has_started = has_started or worker.watchdog.started
            if code == NODE_ENDED and self._processes == 1:
                return ExitCode.FAILED
            if not has_started and code > 0:
                logger.error("the worker could not start")
                return code
            if time.monotonic() > began + STEADY_AFTER:
                backoff.reset()
            pause, how = backoff.next(), f"signal {-code}" if code < 0 else f"exit code {code}"
            logger.warning(
                "process %d ended with %s (%d in a row); another starts in %g s",
                *(worker.process.pid, how, backoff.failures, pause),
            )
            await asyncio.sleep(pause)

    async def _health(self) -> Health:
        answers = await asyncio.gather(*(worker.health() for worker in self._workers.values()))
        reasons = [reason for health in answers for reason in health.reasons]
        if starting := len(answers) < self._processes:
            reasons.append("the processes are still starting")
        return Health(all(answers) and not starting, tuple(dict.fromkeys(reasons)))

    def _kill_and_exit(self) -> None:
        for worker in self._workers.values():
            worker.kill()
        exit_now()
