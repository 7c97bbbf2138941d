"""The worker process's end: it makes one call at a time for its node, and can ask the node to make calls in return."""

from __future__ import annotations

import faulthandler
import logging
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from logging.handlers import QueueHandler
from pathlib import Path
from typing import Any, NoReturn

from bikesched._base.errors import UsageError
from bikesched._run.workers.crossing import (
    CALL,
    ERROR,
    HEADER,
    LOG,
    VALUE,
    ThisProcess,
    cannot_cross,
    dump,
    outcome_lost,
)
from bikesched._run.workers.exceptions import dump_exception, load_exception


class NodeChannel:
    """The worker's socket to its node.

    Attributes:
        call: Identifies the call that is being made. The node listens only during one.
    """

    current: NodeChannel

    def __init__(self, descriptor: int) -> None:
        self.call: object | None = None
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._socket.setblocking(True)
        self._input = self._socket.makefile("rb")
        self._lock = threading.RLock()
        self._pid = os.getpid()

    def serve_one(self) -> None:
        _, request = self._receive()
        self.call = object()
        answer = Context().run(_answer, request)
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        if os.getpid() != self._pid:  # the function has forked, and this is its copy
            os._exit(0)
        with self._lock:
            self.call = None
            self._send(*answer)

    def on_node(self, call: object, fn: Callable[..., Any], *args: object) -> Any:
        """Have the node call `fn(*args)` in a thread, where `current_step()` is that of this call."""
        try:
            request = dump((fn, args))
        except Exception as error:
            raise cannot_cross("an argument", error) from error
        if os.getpid() != self._pid:
            raise UsageError("only the worker process itself can reach its node, and not a process that it has forked")
        with self._lock:
            if call is not self.call:
                raise UsageError("this attempt of the step is over")
            self._send(CALL, request)
            kind, answer = self._receive()
        if kind == ERROR:
            raise load_exception(answer, "the node")
        return pickle.loads(answer)

    def put_nowait(self, record: logging.LogRecord) -> None:
        """For `QueueHandler`. A record that the node cannot take goes to stderr, if it is at least a warning."""
        if os.getpid() == self._pid:
            with self._lock:
                if self.call is not None:
                    return self._send(LOG, dump({name: _plain(value) for name, value in vars(record).items()}))
        if logging.lastResort is not None and record.levelno >= logging.lastResort.level:
            logging.lastResort.handle(record)
        return None

    def _send(self, kind: bytes, data: bytes) -> None:
        self._socket.sendall(HEADER.pack(kind, len(data)) + data)

    def _receive(self) -> tuple[bytes, bytes]:
        if len(header := self._input.read(HEADER.size)) < HEADER.size:
            os._exit(0)
        kind, length = HEADER.unpack(header)
        return kind, self._input.read(length)


def serve(descriptor: int) -> NoReturn:
    ThisProcess.is_worker = True
    NodeChannel.current = channel = NodeChannel(descriptor)
    faulthandler.enable()
    with suppress(OSError):  # when memory runs out, Linux then kills a worker and not the node
        Path("/proc/self/oom_score_adj").write_text("1000")
    # The keeper's handler ignores SIGTERM, by which multiprocessing ends the processes that it forks.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    logging.getLogger().addHandler(QueueHandler(channel))  # type: ignore[arg-type]
    while True:
        channel.serve_one()


def set_log_levels(levels: dict[str, int]) -> None:
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)


def _answer(request: bytes) -> tuple[bytes, bytes]:
    try:
        fn, args = pickle.loads(request)
    except BaseException as error:
        return ERROR, dump_exception(cannot_cross("the function or an argument", error))
    try:
        value = fn(*args)
    except BaseException as error:
        return ERROR, dump_exception(error)
    try:
        return VALUE, dump(value)
    except BaseException as error:
        return ERROR, dump_exception(outcome_lost(cannot_cross("the result", error)))


def _plain(value: object) -> object:
    return value if value is None or type(value) in (str, int, float, bool) else str(value)
