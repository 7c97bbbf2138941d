"""Join the server of a folder, starting it if need be, and leave it again.

Three file locks coordinate the clients, which are the processes that use the server. The kernel releases a lock when
its process dies, so none is ever stale.

- `users.lock` is held in shared mode by every client. The supervisor stops the server once it can lock it exclusively.
- `server.lock` is held by the supervisor and by every process of the server.
- `gate.lock` lets one client at a time join or leave.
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
from bikesched._embedded import supervisor
from bikesched._embedded.binaries import plan_server

TIMEOUT = 120.0  # seconds; recovery after a crash, or the last checkpoint, can be slow
_POLL_INTERVAL = 0.01


@contextmanager
def using_server(folder: Path) -> Iterator[str]:
    """Keep the folder's server running, and give the folder of its socket."""
    with ExitStack() as stack:
        try:
            home = _private_subfolder(folder)
            users = stack.enter_context((home / supervisor.USERS_LOCK).open("ab"))
            stack.callback(_leave, home, users, os.getpid())
            with _one_client_at_a_time(home):
                fcntl.flock(users, fcntl.LOCK_SH)
                address = _start_or_join(home)
        except DatabaseError:
            raise
        except OSError as error:
            raise DatabaseError(f"Embedded cannot use the folder {folder}: {error}") from error
        yield address


def _private_subfolder(folder: Path) -> Path:
    """Everything goes in a subfolder that only its owner can open, so an existing folder keeps its mode and files."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    home = folder.resolve() / "embedded"
    home.mkdir(0o700, exist_ok=True)
    if home.lstat().st_uid != os.geteuid():
        raise DatabaseError(f"{home} belongs to another user; run as its owner, or give Embedded another folder")
    home.chmod(0o700)
    return home


@contextmanager
def _one_client_at_a_time(home: Path) -> Iterator[None]:
    with (home / "gate.lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # a forked child would keep the lock after this file is closed


def _start_or_join(home: Path) -> str:
    log = home / "postgres.log"
    started = False
    deadline = time.monotonic() + TIMEOUT
    while time.monotonic() < deadline:
        with (home / "server.lock").open("ab") as server_lock:
            if _try_lock(server_lock):
                if started:
                    last_lines = "\n".join(log.read_text(errors="replace").splitlines()[-10:])
                    raise DatabaseError(f"the embedded PostgreSQL did not start. The end of {log}:\n{last_lines}")
                _start_supervisor(home, log, server_lock.fileno())
                started = True
                deadline = time.monotonic() + TIMEOUT  # the time that a download took does not count
        if address := _address_if_ready(home):
            return address
        time.sleep(_POLL_INTERVAL)
    raise DatabaseUnavailable(f"the embedded PostgreSQL was not ready after {TIMEOUT:.0f} s; see {log}")


def _start_supervisor(home: Path, log: Path, server_lock: int) -> None:
    plan = plan_server(home / "data")
    with log.open("wb") as output:
        subprocess.run(
            [sys.executable, "-I", "-S", supervisor.__file__, json.dumps(plan), str(server_lock)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd="/",
            pass_fds=[server_lock],
            start_new_session=True,
        )


def _address_if_ready(home: Path) -> str | None:
    try:
        address = os.fsdecode((home / supervisor.ADDRESS_FILE).read_bytes())
        # Connect before reading the pid file. A crash leaves "ready" there, but a new server rewrites the file before
        # it listens.
        with socket.socket(socket.AF_UNIX) as probe:
            probe.connect(f"{address}/{supervisor.SOCKET}")
        status = (home / "data" / "postmaster.pid").read_bytes().split()[-1:]
    except OSError:
        return None
    return address if status == [b"ready"] else None


def _leave(home: Path, users: IO[bytes], client_pid: int) -> None:
    """Release this client's lock. If it was the last client, wait until the server has stopped."""
    if os.getpid() != client_pid or not home.exists():  # a forked child must not release its parent's lock
        return
    with _one_client_at_a_time(home), (home / "server.lock").open("ab") as server_lock:
        last = _try_lock(users)
        fcntl.flock(users, fcntl.LOCK_UN)
        deadline = time.monotonic() + TIMEOUT
        while last and not _try_lock(server_lock) and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL)


def _try_lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
