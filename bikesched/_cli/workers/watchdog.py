"""Watching a worker from its parent, which still runs when the worker's loop is blocked or a thread keeps its GIL.

The worker's heartbeat thread sends lines over a socket. Each has the seconds within which the next must come.
"""

import asyncio
import faulthandler
import math
import os
import signal
import socket
import time

from bikesched._cli.failures import ExitCode

STARTED = b"started\n"


class Watched:
    """The worker's end."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._socket.setblocking(False)
        faulthandler.register(signal.SIGQUIT)  # prints every thread's stack, and needs no GIL

    def started(self) -> None:
        self._send(STARTED)

    def promise_next_within(self, seconds: float) -> None:
        if not self._send(f"{seconds}\n".encode()) and not seconds:
            os._exit(ExitCode.FAILED)  # stalled, and the parent is not there to end it

    def _send(self, line: bytes) -> bool:
        try:
            self._socket.send(line)
        except OSError:
            return False
        return True


class Watchdog:
    """The parent's end.

    Attributes:
        started: Whether the worker's node has started.
    """

    def __init__(self, reader: asyncio.StreamReader) -> None:
        self.started = False
        self._reader = reader

    async def overdue(self) -> bool:
        """Wait until the worker misses a deadline. Returns False if it closes the socket first."""
        seconds = math.inf
        while seconds:
            due = time.monotonic() + seconds
            try:
                line = await asyncio.wait_for(self._reader.readline(), None if seconds == math.inf else seconds)
            except TimeoutError:
                # If this process is late too, the whole machine may have been paused. Let the worker catch up.
                seconds = seconds / 4 if time.monotonic() - due > max(seconds / 4, 0.1) else 0
                continue
            if not line:
                return False
            if line == STARTED:
                self.started = True
            else:
                seconds = float(line)
        return True
