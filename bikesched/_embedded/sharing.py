"""Join the server of a folder, starting it if need be, and leave it again.

Three file locks say who is there. The kernel drops them when a process dies, so they are never stale.

- `users.lock` is shared by all users. The keeper waits to have it alone, and then stops the server.
- `server.lock` is held by the keeper and by every process of the server.
- `gate.lock` lets one user at a time join or leave.
"""

from __future__ import annotations

import fcntl
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from bikesched._base.errors import DatabaseError, DatabaseUnavailable
from bikesched._embedded import keeper
from bikesched._embedded.binaries import plan_server

PATIENCE = 120.0  # seconds; recovery after a crash, or the last checkpoint, can be slow


@contextmanager
def using_server(folder: Path) -> Iterator[str]:
    """Keep the folder's server running, and give the folder of its socket."""
    with ExitStack() as stack:
        try:
            home = _private_home(folder)
            users = stack.enter_context((home / keeper.USERS_LOCK).open("ab"))
            stack.callback(_leave, home, users, os.getpid())
            with _gate(home):
                fcntl.flock(users, fcntl.LOCK_SH)
                address = _start_or_join(home)
        except DatabaseError:
            raise
        except OSError as error:
            raise DatabaseError(f"Embedded cannot use the folder {folder}: {error}") from error
        yield address


def _private_home(folder: Path) -> Path:
    """All goes in a closed subfolder, so a folder that was already there keeps its mode and its files."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    home = folder.resolve() / "embedded"
    home.mkdir(0o700, exist_ok=True)
    if home.lstat().st_uid != os.geteuid():
        raise DatabaseError(f"{home} belongs to another user; run as its owner, or give Embedded another folder")
    home.chmod(0o700)
    return home


@contextmanager
def _gate(home: Path) -> Iterator[None]:
    with (home / "gate.lock").open("ab") as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(gate, fcntl.LOCK_UN)  # closing is not enough if another thread has forked


def _start_or_join(home: Path) -> str:
    log = home / "postgres.log"
    started = False
    for _ in _polls():
        with (home / "server.lock").open("ab") as server_lock:
            if _try_lock(server_lock):
                if started:
                    last_lines = "\n".join(log.read_text(errors="replace").splitlines()[-10:])
                    raise DatabaseError(f"the embedded PostgreSQL did not start. The end of {log}:\n{last_lines}")
                _start_keeper(home, log, server_lock.fileno())
                started = True
        if address := _address_if_ready(home):
            return address
    raise DatabaseUnavailable(f"the embedded PostgreSQL was not ready after {PATIENCE:.0f} s; see {log}")


def _start_keeper(home: Path, log: Path, server_lock: int) -> None:
    plan = plan_server(home / "data")
    with log.open("wb") as output:
        subprocess.run(
            [sys.executable, "-I", "-S", keeper.__file__, json.dumps(plan), str(server_lock)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd="/",
            pass_fds=[server_lock],
            start_new_session=True,
        )


def _address_if_ready(home: Path) -> str | None:
    try:
        address = os.fsdecode((home / keeper.ADDRESS).read_bytes())
        # The socket first: a crash leaves "ready" in the pid file, which a new server rewrites before it listens.
        with socket.socket(socket.AF_UNIX) as probe:
            probe.connect(f"{address}/{keeper.SOCKET}")
        status = (home / "data" / "postmaster.pid").read_bytes().split()[-1:]
    except OSError:
        return None
    return address if status == [b"ready"] else None


def _leave(home: Path, users: IO[bytes], joined_by: int) -> None:
    """Give up this use, and if it was the last, wait until the server has stopped."""
    if os.getpid() != joined_by or not home.exists():  # a forked child must not give up its parent's lock
        return
    with _gate(home), (home / "server.lock").open("ab") as server_lock:
        last = _try_lock(users)
        fcntl.flock(users, fcntl.LOCK_UN)
        for _ in _polls():
            if not last or _try_lock(server_lock):
                return


def _try_lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _polls() -> Iterator[None]:
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        yield
        time.sleep(0.01)
