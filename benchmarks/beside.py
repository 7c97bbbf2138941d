"""What the comparisons outside the race share: their command line, and their peers' processes."""

import argparse
import asyncio
import subprocess
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager

from benchmarks.server import running_server


@contextmanager
def running(command: list[str]) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


def main(
    module: str, description: str | None, compare: Callable[[str, int, float], Coroutine[None, None, str]]
) -> None:
    """Print what `compare(server, rounds, scale)` returns."""
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{module}", description=description)
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every size")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.scale <= 0:
        parser.error("--rounds and --scale must be positive")
    with running_server() as server:
        print(asyncio.run(compare(server, arguments.rounds, arguments.scale)))
