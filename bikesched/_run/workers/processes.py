"""A node's worker processes. They are started when needed, and used again."""

from __future__ import annotations

import asyncio
import logging
import math
import os
import sys
from collections.abc import Callable
from typing import Any

import anyio

from bikesched._base.errors import ProcessDied, UsageError
from bikesched._base.odd_exceptions import is_a
from bikesched._base.tasks import spawn
from bikesched._run.outcome import permanent
from bikesched._run.workers.capacity import Capacity, Wait
from bikesched._run.workers.crossing import Module, cannot_cross, dump, import_modules
from bikesched._run.workers.hooks import Returned, WorkerHooks
from bikesched._run.workers.process import WorkerProcess
from bikesched._run.workers.serving import set_log_levels

NEEDS_POSIX = "process=True needs Linux or macOS"
START_TIMEOUT = 120.0  # seconds for a process to start and to import what a call needs
IDLE_TIMEOUT = 300.0  # seconds until an unused process is ended, which frees its memory


class Processes:
    def __init__(self, count: int | None, hooks: WorkerHooks) -> None:
        self.capacity = Capacity(count or _cores())
        self.hooks = hooks
        self._limiter = anyio.CapacityLimiter(math.inf)
        self._all: set[WorkerProcess] = set()
        self._idle: dict[WorkerProcess, asyncio.TimerHandle] = {}

    async def call(self, fn: Callable[..., Any], args: tuple[Any, ...], wait: Wait) -> Returned:
        """If this is cancelled, it kills the process, and raises once that is gone."""
        if os.name != "posix":
            return None, permanent(UsageError(NEEDS_POSIX))
        modules: set[str] = set()
        try:
            request = dump((fn, args), modules)
        except Exception as error:
            return None, cannot_cross("the function or an argument", error)
        await self.capacity.acquire(wait)
        worker, reusable = None, False
        try:
            worker = self._take_idle() or await self._start()
            if not modules <= worker.modules and (failure := await self._prepare(worker, modules, wait)) is not None:
                return None, failure
            value, raised = await worker.call(request)
            reusable = worker.usable and not (raised is not None and is_a(raised, MemoryError))
            return value, raised
        finally:
            if worker is None:
                self.capacity.release()
            elif reusable:
                self._idle[worker] = asyncio.get_running_loop().call_later(IDLE_TIMEOUT, worker.kill)
                self.capacity.release()
            else:
                worker.kill()
                worker.ended.add_done_callback(lambda _: self.capacity.release())
                await asyncio.wait([worker.ended])

    async def check(self, fn: Callable[..., Any]) -> None:
        """Raise unless a worker process can load the function."""

        async def wait(ready: asyncio.Future[Any], _: object) -> None:
            await asyncio.wait([ready])

        if (error := (await self.call(callable, (fn,), wait))[1]) is not None:
            raise error

    async def close(self) -> None:
        for worker in self._all:
            worker.kill()
        if self._all:
            await asyncio.wait([worker.ended for worker in self._all])

    def _take_idle(self) -> WorkerProcess | None:
        """The one that was used last, so that the others can time out."""
        while self._idle:
            worker, timer = self._idle.popitem()
            timer.cancel()
            if worker.usable:
                return worker
            worker.kill()
        return None

    async def _start(self) -> WorkerProcess:
        worker = await WorkerProcess.start(self._limiter)
        self._all.add(worker)
        worker.ended.add_done_callback(lambda _: self._forget(worker))
        return worker

    def _forget(self, worker: WorkerProcess) -> None:
        self._all.discard(worker)
        if (timer := self._idle.pop(worker, None)) is not None:
            timer.cancel()

    async def _prepare(self, worker: WorkerProcess, modules: set[str], wait: Wait) -> BaseException | None:
        """Starting and importing can take seconds, which do not count against the job's timeouts."""
        task = spawn(self._set_up_and_import(worker, modules))
        try:
            await wait(task, None)
            return task.result()
        finally:
            task.cancel()

    async def _set_up_and_import(self, worker: WorkerProcess, modules: set[str]) -> BaseException | None:
        try:
            async with asyncio.timeout(START_TIMEOUT):
                return (None if worker.is_set_up else await self._set_up(worker)) or await _import(worker, modules)
        except TimeoutError:
            return ProcessDied(f"the worker process had not started and imported its code after {START_TIMEOUT:g} s")

    async def _set_up(self, worker: WorkerProcess) -> BaseException | None:
        worker.is_set_up = True
        for fn, args in [(set_log_levels, (_log_levels(),)), *((setup, ()) for setup in self.hooks.process_setup)]:
            modules: set[str] = set()
            try:
                request = dump((_drop_result, (fn, *args)), modules)
            except Exception as error:
                return cannot_cross("a function of on_process_start", error)
            if (failure := await _import(worker, modules)) is not None:
                return failure
            if (failure := (await worker.call(request))[1]) is not None:
                return failure
        return None


async def _import(worker: WorkerProcess, modules: set[str]) -> BaseException | None:
    missing = sorted(modules - worker.modules)
    _, error = await worker.call(dump((import_modules, ([Module.named(name) for name in missing],))))
    if error is None:
        worker.modules.update(missing)
    return error if error is None or is_a(error, ProcessDied) else cannot_cross("the function's module", error)


def _drop_result(fn: Callable[..., object], *args: object) -> None:
    fn(*args)


def _log_levels() -> dict[str, int]:
    loggers = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    return {logger.name: logger.level for logger in loggers if isinstance(logger, logging.Logger) and logger.level}


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
