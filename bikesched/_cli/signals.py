"""Ctrl-C and SIGTERM, for the commands that keep running."""

import asyncio
import os
import signal
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from bikesched._cli.failures import ExitCode

T = TypeVar("T")

# Launchers such as `uv run` forward a Ctrl-C that the terminal has also delivered, so a repeat this soon is ignored.
DUPLICATE_WINDOW = 1.0  # seconds


def stop_on_signals(
    on_second_interrupt: Callable[[], None] = lambda: None, limit: float | None = None
) -> asyncio.Event:
    """The event that a signal sets. If the process is still there `limit` seconds later, it exits."""
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    first: float | None = None

    def handle(number: int, frame: object) -> None:
        nonlocal first
        if first is None:
            first = time.monotonic()
            if limit is not None:
                exit_within(limit, ExitCode.FAILED)
            if not loop.is_closed():
                loop.call_soon_threadsafe(stop.set)
        elif number == signal.SIGINT and time.monotonic() > first + DUPLICATE_WINDOW:
            on_second_interrupt()

    # Not loop.add_signal_handler, whose handlers cannot run while a job blocks the loop.
    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    if os.name == "posix":
        # The handler for SIGINT that was there is asyncio's, for this process's loop.
        _restore_in_forks(handle, before | {signal.SIGINT: signal.default_int_handler})
    return stop


def _restore_in_forks(ours: object, handlers: dict[signal.Signals, Any]) -> None:
    """A process that a handler forks, as for a pool, must die of SIGTERM as it would in any other program."""
    forking = threading.local()

    def block() -> None:  # or a signal that reached the new process before `restore` would be lost
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, handlers)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def restore() -> None:
        for number, handler in handlers.items():
            if signal.getsignal(number) is ours:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        signal.set_wakeup_fd(-1)  # it would tell the parent's loop of the child's signals
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)


async def unless_stopped(stop: asyncio.Event, work: Coroutine[Any, Any, T]) -> T | None:
    """The work's result. If `stop` comes first: None, once the work has been cancelled and has cleaned up."""
    task, stopped = asyncio.create_task(work), asyncio.create_task(stop.wait())
    try:
        await asyncio.wait([task, stopped], return_when=asyncio.FIRST_COMPLETED)
    finally:
        stopped.cancel()
        task.cancel()
        await asyncio.wait([task])
    return None if task.cancelled() else task.result()


@contextmanager
def interruptible() -> Iterator[None]:
    """For code that blocks the loop, such as a prompt: asyncio would put Ctrl-C off until the next await."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def exit_now() -> None:
    os._exit(ExitCode.INTERRUPTED)


def exit_within(seconds: float, code: int) -> None:
    """A handler that ignores cancellation, or a step's thread, would otherwise keep the process alive."""
    timer = threading.Timer(seconds, os._exit, [code])
    timer.daemon = True
    timer.start()
