"""Restate's server, from its makers' npm package. Each measurement has a fresh one.

At its start it asks GitHub for its latest release, which no setting turns off.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.process import ProcessFailed, running

NODE = "bench"
# All else is its default, so it syncs its log to disk before it acknowledges anything.
SETTINGS = {
    "RESTATE_DISABLE_TELEMETRY": "true",
    "RESTATE_LISTEN_MODE": "unix",  # as the embedded PostgreSQL does, so it opens no port
    "RESTATE_BIND_IP": "127.0.0.1",
    "RESTATE_ADVERTISED_HOST": "127.0.0.1",
    "RESTATE_NODE_NAME": NODE,
    "RESTATE_LOG_FILTER": "error",
    "RESTATE_DEFAULT_NUM_PARTITIONS": "1",  # one log takes all writes, so more of them share a flush
}


@contextmanager
def running_restate() -> Iterator[str]:
    """Start a server, and yield the folder in which its sockets will appear."""
    with tempfile.TemporaryDirectory() as folder, running([_program(), "--no-logo", "--base-dir", folder], SETTINGS):
        yield str(Path(folder, NODE))


def _program() -> str:
    """The native program, without the Node.js wrapper that npm puts around it."""
    if prefix := os.environ.get("BIKESCHED_BENCH_RESTATE"):
        for program in Path(prefix).glob("node_modules/@restatedev/restate-server-*/bin/restate-server"):
            return str(program)
    raise ProcessFailed("set BIKESCHED_BENCH_RESTATE to the folder in which npm installed @restatedev/restate-server")
