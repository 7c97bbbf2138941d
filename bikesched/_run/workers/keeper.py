"""The program that a node starts for each worker process. It forks the worker, and stays behind to kill it.

A worker cannot watch its node itself, since its function may never release the GIL. The keeper runs no code of the
application's, and is run by its path so that it does not even import bikesched.
"""

from __future__ import annotations

import ctypes
import json
import os
import select
import signal
import sys
from contextlib import suppress
from pathlib import Path

VARIABLE = "BIKESCHED_KEEPER"
NODE_CHECK = 0.25  # seconds between looks at the parent's pid, for a node whose own fork holds the lifeline open

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def main() -> None:
    given = json.loads(os.environ.pop(VARIABLE))
    lifeline, channel = given["sockets"]
    # A process manager may signal every process of a service. The node decides how long its jobs may go on.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans come here, even those that have left the process group
    if worker := os.fork():
        os.close(channel)
        _keep(worker, given["node"], lifeline)
        return
    os.close(lifeline)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    sys.path[:], sys.argv[:] = given["path"], given["argv"]
    from bikesched._run.workers.serving import serve

    serve(channel)


def _keep(worker: int, node: int, lifeline: int) -> None:
    """Once the worker has ended or the node has let go, kill all that is left, and tell the node the exit code."""
    try:
        code = _watch(worker, node, lifeline)
        _kill_children(worker if code is None else None)
        os.write(lifeline, json.dumps(code).encode())
    finally:
        os.killpg(0, signal.SIGKILL)


def _watch(worker: int, node: int, lifeline: int) -> int | None:
    signalled, on_signal = os.pipe()
    os.set_blocking(on_signal, False)
    signal.set_wakeup_fd(on_signal)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    poll = select.poll()
    poll.register(lifeline, select.POLLIN)
    poll.register(signalled, select.POLLIN)
    while os.getppid() == node:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == worker:
            return os.waitstatus_to_exitcode(status)
        for ready, _ in () if pid else poll.poll(NODE_CHECK * 1000):
            if ready == lifeline:
                return None
            os.read(signalled, 1024)
    return None


def _kill_children(worker: int | None) -> None:
    """Each child's own children become the keeper's when it dies, so this goes on until none is left."""
    if worker is not None:
        _kill(worker)
    while sum(map(_kill, _children())):
        pass


def _kill(child: int) -> bool:
    with suppress(OSError):
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        return True
    return False


def _children() -> list[int]:
    """Empty where there is no /proc. Only the process group is killed there."""
    children = []
    for stat in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):  # it has just ended
            if int((stat / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(stat.name))
    return children


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


if __name__ == "__main__":
    main()
