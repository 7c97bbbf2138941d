"""Choose the PostgreSQL programs, and the account that runs them."""

from __future__ import annotations

import glob
import os
import pwd
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from bikesched._base.errors import DatabaseError
from bikesched._embedded.cache import DownloadFailed, cached_binaries, lacks_glibc
from bikesched._embedded.supervisor import ServerPlan, as_account

OLDEST_MAJOR = 14
DOWNLOADED_MAJOR = 18  # for a new data folder
_USUAL_FOLDERS = (
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/usr/libexec/postgresql*",
    "/opt/homebrew/opt/postgresql*/bin",
    "/usr/local/opt/postgresql*/bin",
    "/Applications/Postgres.app/Contents/Versions/*/bin",
    "/usr/local/pgsql/bin",
)


def plan_server(data: Path) -> ServerPlan:
    """Find programs that can open `data`, or create it if it is not there yet. Downloads them if there are none."""
    account = _server_account(data)
    needed = _major_of_data(data)
    chosen = os.environ.get("BIKESCHED_POSTGRES_BIN")
    rejected = []
    for folder in [Path(chosen).absolute()] if chosen else dict.fromkeys(_machine_folders()):
        major = _major_of_programs(folder, None)
        if major is None:
            continue
        if major < OLDEST_MAJOR or needed not in (None, major):
            rejected.append(f"{folder} has version {major}")
        elif account and _major_of_programs(folder, account) is None:
            rejected.append(f"only root can run the programs in {folder}, and PostgreSQL refuses to run as root")
        else:
            return ServerPlan(str(data), str(folder), account)
    if chosen and not rejected:
        raise DatabaseError(f"BIKESCHED_POSTGRES_BIN is {chosen}, which holds no working postgres and initdb")
    major = needed or DOWNLOADED_MAJOR
    if not chosen:
        try:
            folder = cached_binaries(major)
        except DownloadFailed as error:
            rejected.append(f"the download from conda-forge failed ({error})")
        else:
            if _major_of_programs(folder, account) == major:
                return ServerPlan(str(data), str(folder), account)
            rejected.append(f"the download in {folder.parent} does not run (delete it to download it again)")
    wanted = f"{needed}, which made the data in {data}" if needed else f"{OLDEST_MAJOR} or later"
    raise DatabaseError(
        f"Embedded needs PostgreSQL {wanted}, but {'; '.join(rejected)}. Install it with the system's package manager, "
        f"as in `{_install_command(needed)}`, or set BIKESCHED_POSTGRES_BIN to the folder of its programs"
    )


def _install_command(major: int | None) -> str:
    if sys.platform == "darwin":
        return f"brew install postgresql@{major or DOWNLOADED_MAJOR}"
    if lacks_glibc():
        return f"apk add postgresql{major or ''}"
    return f"apt install postgresql-{major}" if major else "apt install postgresql"


def _major_of_data(data: Path) -> int | None:
    """The major version that made the data, or None if there is no data yet."""
    if not data.exists():
        return None
    written = (data / "PG_VERSION").read_text(errors="replace").strip()
    if not written.isdecimal() or int(written) < OLDEST_MAJOR:
        raise DatabaseError(f"{data} is not data of PostgreSQL {OLDEST_MAJOR} or later: PG_VERSION holds {written!r}")
    return int(written)


def _server_account(data: Path) -> tuple[int, int] | None:
    """Under root, the user and group ids to run the server with, because PostgreSQL refuses to run as root."""
    if os.geteuid() != 0:
        return None
    if not os.path.isdir("/proc/self/fd"):
        raise DatabaseError("Embedded can run as root only on Linux; run this program as an ordinary user")
    if data.exists() and (owner := data.stat()).st_uid != 0:
        return owner.st_uid, owner.st_gid
    for name in ("postgres", "nobody"):
        with suppress(KeyError):
            entry = pwd.getpwnam(name)
            return entry.pw_uid, entry.pw_gid
    raise DatabaseError("PostgreSQL refuses to run as root, and there is no user postgres or nobody to run it as")


def _machine_folders() -> Iterator[Path]:
    if initdb := shutil.which("initdb"):
        yield Path(initdb).resolve().parent
    if pg_config := shutil.which("pg_config"):
        answer = subprocess.run([pg_config, "--bindir"], capture_output=True, text=True)
        yield from map(Path, answer.stdout.splitlines())
    yield Path(os.environ.get("CONDA_PREFIX", sys.prefix), "bin")
    for pattern in _USUAL_FOLDERS:
        yield from map(Path, sorted(glob.glob(pattern), reverse=True))


def _major_of_programs(folder: Path, account: tuple[int, int] | None) -> int | None:
    """The major version in `folder`, if the account can run a server from it."""
    try:
        (folder / "initdb").stat()
        answer = subprocess.run([folder / "postgres", "-V"], capture_output=True, text=True, **as_account(account))
    except OSError:
        return None
    version = re.search(r"\(PostgreSQL\) (\d+)", answer.stdout)
    return int(version[1]) if version else None
