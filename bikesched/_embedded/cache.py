"""The PostgreSQL builds that were downloaded from conda-forge, one folder for each major version."""

from __future__ import annotations

import importlib.util
import os
import platform
import stat
import subprocess
import sys
from pathlib import Path

from bikesched._base.errors import MissingExtra
from bikesched._embedded import download

CHANNEL = "conda-forge"
STALL_TIMEOUT = 10.0  # seconds with nothing received, after which the download is given up


class DownloadFailed(Exception):
    """The message is the reason."""


def cached_binaries(major: int) -> Path:
    """The folder of that version's programs. The first call downloads them."""
    if lacks_glibc():
        raise DownloadFailed("its builds need glibc, which this system lacks")
    if not all(map(importlib.util.find_spec, ("platformdirs", "rattler"))):
        raise MissingExtra(f"Embedded, to download PostgreSQL {major} on a machine that lacks it,", "postgres")
    folder = _cache_folder() / f"postgresql-{major}-{platform.machine()}"
    if not (folder / download.COMPLETE).exists():
        _run_download(major, folder)
    return folder / "bin"


def lacks_glibc() -> bool:
    """Whether this is a Linux with another C library, such as Alpine with musl."""
    return sys.platform == "linux" and platform.libc_ver()[0] != "glibc"


def _cache_folder() -> Path:
    """The user's cache. Root gets the system's instead, unless its own is fit for the server's unprivileged user."""
    import platformdirs

    own = platformdirs.user_cache_path("bikesched").resolve()
    if os.geteuid() != 0:
        return own
    existing = [folder.stat() for folder in (own, *own.parents) if folder.exists()]
    # The owner matters because sudo may keep HOME, and root must not install into another user's cache.
    if all(status.st_uid == 0 and status.st_mode & stat.S_IXOTH for status in existing):
        return own
    return platformdirs.site_cache_path("bikesched")


def _run_download(major: int, folder: Path) -> None:
    finished = subprocess.run(
        [sys.executable, "-P", download.__file__, CHANNEL, str(major), folder, str(STALL_TIMEOUT)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        umask=0o022 if os.geteuid() == 0 else -1,  # the server's user must be able to read what root downloads
    )
    if not (folder / download.COMPLETE).exists():
        raise DownloadFailed(finished.stdout.strip() or f"its process ended with status {finished.returncode}")
