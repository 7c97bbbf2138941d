"""Runs a coroutine function in a fresh interpreter, on uvloop, or a command beside it."""

import asyncio
import multiprocessing
import os
import subprocess
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")
Send = Callable[[object], None]

CORES = os.cpu_count() or 1


class ProcessFailed(Exception):
    """A process raised, died or stayed silent."""


class Process:
    """The parent's view of a running process."""

    def __init__(self, pid: int | None, pipe: Connection) -> None:
        self.pid = pid
        self._pipe = pipe

    async def receive(self, timeout: float = 300) -> Any:
        """Return the next value that the process sends."""
        if not await asyncio.to_thread(self._pipe.poll, timeout):
            raise ProcessFailed(f"no answer within {timeout} s")
        try:
            message = self._pipe.recv()
        except EOFError:
            raise ProcessFailed("the process died") from None
        if isinstance(message, ProcessFailed):
            raise message
        return message


@contextmanager
def started(function: Callable[..., Awaitable[object]], *args: object) -> Iterator[Process]:
    """Run `function(send, *args)` in a new process. What it starts keeps running until the block ends."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_main, args=(theirs, function, args))
    process.start()
    theirs.close()
    try:
        yield Process(process.pid, ours)
    finally:
        process.kill()  # its database is about to be dropped, and a graceful stop takes some systems seconds
        process.join()


@contextmanager
def running(command: list[str], env: Mapping[str, str] | None = None) -> Iterator[subprocess.Popen[bytes]]:
    """Run a command until the block ends. It is then killed with its children, as it is if this process dies first."""
    with (
        subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, start_new_session=True) as process,
        # This shell waits for its input to close, which the kernel does even for a process that was killed.
        subprocess.Popen(
            ["sh", "-c", f"read line; kill -KILL -{process.pid} 2>/dev/null"],
            stdin=subprocess.PIPE,
            start_new_session=True,
        ),
    ):
        yield process


async def call_in_process(function: Callable[..., Awaitable[T]], *args: object) -> T:
    """Return the result of `function(*args)`, run in a new process."""
    with started(_send_result, function, args) as process:
        result: T = await process.receive()
        return result


async def _send_result(send: Send, function: Callable[..., Awaitable[object]], args: tuple[object, ...]) -> None:
    send(await function(*args))


def _main(pipe: Connection, function: Callable[..., Awaitable[object]], args: tuple[object, ...]) -> None:
    async def run() -> None:
        try:
            await function(pipe.send, *args)
        except Exception as error:
            traceback.print_exc()
            pipe.send(ProcessFailed(f"{type(error).__name__}: {error}"))
        await asyncio.Event().wait()

    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # standard output is for the results alone
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    uvloop.run(run())


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
