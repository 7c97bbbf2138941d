"""A worker in a child process, and both ends of the socket that connects it to its parent.

The parent sends a line to ask for the child's health. The child stops when the socket closes, so no worker outlives a
parent that was killed.
"""

import asyncio
import json
import os
import socket
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict
from typing import Self

from bikesched import Health
from bikesched._cli.workers.probes import HealthCheck

OPTIONS_VARIABLE = "BIKESCHED_WORKER_OPTIONS"  # not arguments, as other users could read the DSN there
HEALTH_TIMEOUT = 5.0


class WorkerProcess:
    def __init__(
        self, process: asyncio.subprocess.Process, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.process = process
        self._reader = reader
        self._writer = writer
        self._asking = asyncio.Lock()
        self._unanswered = False

    @classmethod
    async def start(cls, application: str, options: Mapping[str, object], output: int | None = None) -> Self:
        """`options` are those of `NodeOptions`."""
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_connection(sock=ours)
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "bikesched._cli.workers.child"),
                stdin=theirs.fileno(),
                stdout=output,
                stderr=output,
                env=os.environ | {OPTIONS_VARIABLE: json.dumps({"application": application, **options})},
                start_new_session=True,  # the terminal's Ctrl-C is for the parent alone
            )
        return cls(process, reader, writer)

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

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            self.process.kill()


@asynccontextmanager
async def connected_to_parent(check: HealthCheck, stop: asyncio.Event) -> AsyncIterator[None]:
    reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=os.dup(0)))
    with open(os.devnull) as nothing:  # or a handler's subprocesses would inherit the socket
        os.dup2(nothing.fileno(), 0)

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
