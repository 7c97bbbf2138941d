"""The process that downloads one major version of PostgreSQL from a conda channel.

It runs as a script, so that py-rattler's threads never live in the application's process, and so that Ctrl-C ends it
at once. Progress goes to stderr, and the reason for a failure to stdout.
"""

from __future__ import annotations

import asyncio
import fcntl
import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

# The programs have their own path written into them, so they cannot be installed elsewhere and then renamed.
# Instead, this file is written last.
COMPLETE = "complete"
_DOWNLOADS = "downloads"


def download(channel: str, major: str, folder: Path, stall_timeout: float) -> None:
    """Fill `folder`, unless another process does so first."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f"{folder.name}.lock").open("ab") as lock:
        print(f"bikesched: downloading PostgreSQL {major} from {channel} into {folder} ...", file=sys.stderr)
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (folder / COMPLETE).exists():
            return
        shutil.rmtree(folder, ignore_errors=True)  # what a killed download left
        folder.mkdir()
        asyncio.run(_install_unless_stalled(channel, major, folder, stall_timeout))
        shutil.rmtree(folder / _DOWNLOADS, ignore_errors=True)
        (folder / COMPLETE).touch()


async def _install_unless_stalled(channel: str, major: str, folder: Path, stall_timeout: float) -> None:
    """A limit on the whole download would fail a slow network, so give up only when the folder stops growing."""
    import rattler  # before the clock starts

    async def install() -> None:
        records = await rattler.solve(
            [channel],
            [f"postgresql {major}.*"],
            gateway=rattler.Gateway(cache_dir=folder / _DOWNLOADS / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        # On a terminal, py-rattler draws progress bars.
        await rattler.install(records, folder, cache_dir=folder / _DOWNLOADS / "packages")

    installing = asyncio.create_task(install())
    size = 0
    while True:
        await asyncio.wait([installing], timeout=stall_timeout)
        if installing.done():
            return installing.result()
        previous, size = size, _bytes_in(folder)
        if size == previous:
            raise TimeoutError(f"nothing arrived for {stall_timeout:g} s")


def _bytes_in(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # temporary files come and go
                total += Path(parent, name).lstat().st_size
    return total


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        download(sys.argv[1], sys.argv[2], Path(sys.argv[3]), float(sys.argv[4]))
    except Exception as error:
        print(*str(error).split())
        sys.exit(1)
