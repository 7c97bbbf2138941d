"""The node's end of one worker process."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, Self

import anyio
import anyio.to_thread

from bikesched._base.errors import ProcessDied
from bikesched._base.tasks import spawn
from bikesched._run.workers import keeper
from bikesched._run.workers.crossing import CALL, ERROR, HEADER, LOG, SCRIPT, VALUE, cannot_cross, dump, outcome_lost
from bikesched._run.workers.exceptions import dump_exception, load_exception
from bikesched._run.workers.hooks import Returned

READ_BUFFER = 2**22


class WorkerProcess:
    """A process that makes one call at a time.

    Attributes:
        modules: The modules that it has imported for the node.
        is_set_up: Whether it has run the application's setup.
        ended: Gives its exit code once it is gone, with all the processes that it has started.
    """

    _reader: asyncio.StreamReader
    _writer: asyncio.StreamWriter

    def __init__(
        self, process: subprocess.Popen[bytes], lifeline: socket.socket, limiter: anyio.CapacityLimiter
    ) -> None:
        self.modules: set[str] = set()
        self.is_set_up = False
        self._process = process
        self._lifeline = lifeline
        self._limiter = limiter
        self._killed = False
        self.ended = spawn(self._watch())

    @classmethod
    async def start(cls, limiter: anyio.CapacityLimiter) -> Self:
        """Returns at once. The process reads its first call when it is ready."""
        sys.modules.setdefault(SCRIPT, sys.modules["__main__"])  # for the values that come back
        with ExitStack() as theirs, ExitStack() as ours:
            lifeline, their_lifeline = socket.socketpair()
            ours.enter_context(lifeline), theirs.enter_context(their_lifeline)
            channel, their_channel = socket.socketpair()
            ours.enter_context(channel), theirs.enter_context(their_channel)
            reader, writer = await asyncio.open_connection(sock=channel, limit=READ_BUFFER)
            ours.callback(writer.close)
            sockets = their_lifeline.fileno(), their_channel.fileno()
            given = {"sockets": sockets, "node": os.getpid(), "path": list(map(str, sys.path)), "argv": sys.argv}
            process = subprocess.Popen(
                [sys.executable, "-P", keeper.__file__],
                stdin=subprocess.DEVNULL,
                pass_fds=sockets,
                env=os.environ | {keeper.VARIABLE: json.dumps(given)},
                start_new_session=True,
            )
            ours.pop_all()
        worker = cls(process, lifeline, limiter)
        worker._reader, worker._writer = reader, writer
        return worker

    @property
    def usable(self) -> bool:
        return not (self._killed or self._reader.at_eof())

    def kill(self) -> None:
        self._killed = True
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    async def call(self, request: bytes) -> Returned:
        """`request` is a pickled function with its arguments. Kill the process if this is cancelled."""
        self._send(CALL, request)
        try:
            while True:
                kind, length = HEADER.unpack(await self._reader.readexactly(HEADER.size))
                data = await self._reader.readexactly(length)
                if kind == LOG:
                    logging.getLogger().handle(logging.makeLogRecord(pickle.loads(data)))
                    await asyncio.sleep(0)  # a flood of records must not hold up the loop
                elif kind == CALL:
                    self._send(
                        *await anyio.to_thread.run_sync(_answer, data, abandon_on_cancel=True, limiter=self._limiter)
                    )
                else:
                    return _returned(kind, data)
        except (asyncio.IncompleteReadError, ConnectionError):
            await asyncio.wait([self.ended], timeout=1)  # it lives on if its function has only closed the socket
            self.kill()
            await asyncio.wait([self.ended])
            return None, outcome_lost(ProcessDied(f"the worker process {_cause(self.ended.result())}"))

    def _send(self, kind: bytes, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(HEADER.pack(kind, len(data)) + data)

    async def _watch(self) -> int | None:
        report = b""
        try:
            self._lifeline.setblocking(False)
            with suppress(ConnectionError):
                report = await asyncio.get_running_loop().sock_recv(self._lifeline, 64)
        finally:
            self.kill()
            self._lifeline.close()
            self._writer.transport.abort()
        if not report:  # the keeper itself was killed
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        code = await anyio.to_thread.run_sync(self._process.wait, limiter=self._limiter)
        return json.loads(report) if report else code


def _returned(kind: bytes, data: bytes) -> Returned:
    if kind == ERROR:
        return None, load_exception(data, "the worker process")
    try:
        return pickle.loads(data), None
    except Exception as error:
        return None, outcome_lost(cannot_cross("the result", error))


def _answer(request: bytes) -> tuple[bytes, bytes]:
    """Make a call that the worker has asked for."""
    try:
        fn: Callable[..., Any]
        fn, args = pickle.loads(request)
        return VALUE, dump(fn(*args))
    except BaseException as error:
        return ERROR, dump_exception(error)


def _cause(code: int | None) -> str:
    if code is None:
        return "closed its connection to the node"
    if code >= 0:
        return f"exited with code {code}"
    if code == -signal.SIGKILL:
        return "was killed by SIGKILL, which usually means that the system or the container ran out of memory"
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')} ({signal.strsignal(-code)})"
