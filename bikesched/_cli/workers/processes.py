"""A worker in a child process, and both ends of the sockets that connect it to its parent.

On one, the parent sends a line to ask for the child's health. The child stops when that socket closes, so no worker
outlives a parent that was killed. The other is the watchdog's.
"""

import asyncio
import json
import logging
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict
from typing import Self

from bikesched import Health
from bikesched._cli.workers.probes import HealthCheck
from bikesched._cli.workers.watchdog import Watchdog, Watched

logger = logging.getLogger("bikesched")

OPTIONS_VARIABLE = "BIKESCHED_WORKER_OPTIONS"  # not arguments, as other users could read the DSN there
HEALTH_TIMEOUT = 5.0
STACK_TIMEOUT = 0.05  # seconds for a stalled process to print its stacks
NODE_ENDED = 75  # the exit code of a child whose node has stopped by itself

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class WorkerProcess:
    """A worker that is killed if it stalls."""

    def __init__(self, process: asyncio.subprocess.Process, health: Streams, watchdog: Streams) -> None:
        self.process = process
        self.watchdog = Watchdog(watchdog[0])
        self._watchdog_writer = watchdog[1]
        self._reader, self._writer = health
        self._asking = asyncio.Lock()
        self._unanswered = False
        self._watching = asyncio.create_task(self._kill_when_stalled())

    @classmethod
    async def start(cls, application: str, options: Mapping[str, object], output: int | None = None) -> Self:
        """`options` are those of `NodeOptions`."""
        (health, their_health), (watchdog, their_watchdog) = socket.socketpair(), socket.socketpair()
        streams = await asyncio.open_connection(sock=health), await asyncio.open_connection(sock=watchdog)
        with their_health, their_watchdog:
            sockets = their_health.fileno(), their_watchdog.fileno()
            given = json.dumps({"application": application, "sockets": sockets, **options})
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "bikesched._cli.workers.child"),
                stdout=output,
                stderr=output,
                pass_fds=sockets,
                env=os.environ | {OPTIONS_VARIABLE: given},
                start_new_session=True,  # the terminal's Ctrl-C is for the parent alone
            )
        return cls(process, *streams)

    async def health(self) -> Health:
        with suppress(OSError, ValueError):  # a timeout, or a closed socket
            async with asyncio.timeout(HEALTH_TIMEOUT), self._asking:
                if not self._unanswered and not self._writer.is_closing():
                    self._unanswered = True
                    self._writer.write(b"\n")
                answer = json.loads(await self._reader.readline())
                self._unanswered = False
                return Health(answer["ok"], tuple(answer["reasons"]))
        return Health(False, (f"process {self.process.pid} does not answer",))

    async def stop(self) -> None:
        """Let it drain, and wait until it has ended."""
        self._writer.close()
        with suppress(ProcessLookupError):
            self.process.terminate()  # a signal also reaches a worker whose loop is blocked
        await self.process.wait()
        await asyncio.wait([self._watching], timeout=STACK_TIMEOUT)  # for the last lines that it sent
        self._watching.cancel()
        self._watchdog_writer.close()

    def kill(self) -> None:
        """Also kills the processes that its handlers have started, as their jobs will run again elsewhere."""
        if self.process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)

    async def _kill_when_stalled(self) -> None:
        if await self.watchdog.overdue() and self.process.returncode is None:
            logger.error("process %d has stalled, and is killed before its jobs go to others", self.process.pid)
            with suppress(ProcessLookupError):
                self.process.send_signal(signal.SIGQUIT)
            await asyncio.sleep(STACK_TIMEOUT)
            self.kill()


class Parent:
    """The child's ends of the sockets."""

    def __init__(self, health: int, watchdog: int) -> None:
        self.watched = Watched(watchdog)
        self._socket = socket.socket(fileno=health)
        self._socket.set_inheritable(False)

    @asynccontextmanager
    async def answering(self, check: HealthCheck, stop: asyncio.Event) -> AsyncIterator[None]:
        reader, writer = await asyncio.open_connection(sock=self._socket)

        async def answer() -> None:
            with suppress(OSError):
                while await reader.readline():
                    writer.write(json.dumps(asdict(await check())).encode() + b"\n")
            stop.set()

        task = asyncio.create_task(answer())
        try:
            yield
        finally:
            task.cancel()
            writer.close()
