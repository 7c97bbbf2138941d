"""The process that runs an embedded server until no process uses it.

It is started as a script, in a session of its own, so it outlives the process that started it and never gets the
terminal's Ctrl-C. It imports nothing but the standard library, and its output goes to the server's log.
"""

from __future__ import annotations

import ctypes
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any, NamedTuple

SOCKET = ".s.PGSQL.5432"
USERS_LOCK = "users.lock"
ADDRESS_FILE = "address"  # holds the path of the socket's folder

_LONGEST_SOCKET_PATH = 103  # macOS; Linux allows 107
_PR_SET_PDEATHSIG = 1
_INITDB_OPTIONS = ("--username=postgres", "--auth-local=trust", "--auth-host=reject", "--encoding=UTF8", "--locale=C")
_SETTINGS = {
    "listen_addresses": "",
    "port": "5432",
    "unix_socket_directories": ".",  # the data folder, by a relative path because a socket's path is limited
    "unix_socket_permissions": "0700",
    "fsync": "on",
    "max_connections": "200",
}


class ServerPlan(NamedTuple):
    """The data folder, the folder of the programs, and under root the user and group ids to run them with."""

    data: str
    binaries: str
    account: tuple[int, int] | None


def as_account(account: tuple[int, int] | None) -> dict[str, Any]:
    """The arguments that make `subprocess` run a PostgreSQL program as that user and group."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("PG")}
    identity = {"user": account[0], "group": account[1], "extra_groups": []} if account else {}
    return {"cwd": "/", "env": environment | {"LC_ALL": "C"}, **identity}


def supervise(plan: ServerPlan, server_lock: int) -> None:
    """Create the data if need be, start the server, and return when it has stopped."""
    data = Path(plan.data)
    # This may hold a link to the socket, so it is not in TMPDIR, whose path may be too long for a socket address.
    with tempfile.TemporaryDirectory(prefix="bikesched-", dir="/tmp") as scratch:
        if not data.exists():
            _create_data(data, plan, server_lock)
        data.with_name(ADDRESS_FILE).write_bytes(bytes(_socket_folder(data, Path(scratch))))
        settings = [f"--{name}={value}" for name, value in _SETTINGS.items()]
        server = _launch("postgres", data, settings, plan, server_lock)
        threading.Thread(target=_stop_when_unused, args=(server, data.with_name(USERS_LOCK)), daemon=True).start()
        signal.signal(signal.SIGTERM, lambda *_: server.send_signal(signal.SIGINT))
        server.wait()


def _create_data(data: Path, plan: ServerPlan, server_lock: int) -> None:
    """Run initdb in a temporary folder and then rename it, so that a crash never leaves a partial data folder."""
    new_data = data.with_suffix(".new")
    shutil.rmtree(new_data, ignore_errors=True)
    new_data.mkdir(0o700)
    if plan.account:
        os.chown(new_data, *plan.account)
    if _launch("initdb", new_data, list(_INITDB_OPTIONS), plan, server_lock).wait():
        sys.exit("initdb failed")
    new_data.rename(data)
    os.fsync(os.open(data.parent, os.O_RDONLY))


def _launch(
    program: str, data: Path, options: list[str], plan: ServerPlan, server_lock: int
) -> subprocess.Popen[bytes]:
    # Under root, the server's user may not enter the folders above the data, so it gets an open descriptor instead.
    descriptor = os.open(data, os.O_RDONLY)
    return subprocess.Popen(
        [Path(plan.binaries, program), "-D", f"/proc/self/fd/{descriptor}" if plan.account else data, *options],
        pass_fds=(descriptor, server_lock),
        preexec_fn=_stop_with_supervisor,
        **as_account(plan.account),
    )


def _stop_with_supervisor() -> None:
    """Runs in the child: on Linux, ask for a SIGINT if the supervisor dies."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job starts with SIGINT ignored
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGINT)


def _stop_when_unused(server: subprocess.Popen[bytes], users_lock: Path) -> None:
    # The exclusive lock is granted when the last client has left. It is held until this process ends, so a new
    # client waits for the shutdown to finish.
    fcntl.flock(os.open(users_lock, os.O_RDWR), fcntl.LOCK_EX)
    server.send_signal(signal.SIGINT)  # PostgreSQL's fast shutdown


def _socket_folder(data: Path, scratch: Path) -> Path:
    """The data folder, or a link to it if its path does not fit a socket address or a DSN."""
    plain = str(data).isprintable() and not any(mark in str(data) for mark in ",:")
    if plain and len(bytes(data / SOCKET)) <= _LONGEST_SOCKET_PATH:
        return data
    (scratch / "socket").symlink_to(data)
    return scratch / "socket"


# Forking lets the started process exit at once, so the client that started it is left with no zombie child.
if __name__ == "__main__" and os.fork() == 0:
    supervise(ServerPlan(*json.loads(sys.argv[1])), server_lock=int(sys.argv[2]))
