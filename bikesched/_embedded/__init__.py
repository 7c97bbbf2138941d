"""A real PostgreSQL in a folder.

`binaries` chooses the PostgreSQL programs. If the machine has none, `cache` supplies them, and runs `download` to
get them. `sharing` tracks the processes that use the folder, and `supervisor` runs the server while there are any.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from urllib.parse import quote

import anyio

from bikesched._base.errors import InvalidArgument, UsageError, WrongType


class Embedded:
    """A PostgreSQL server with its data in `folder`, reachable by the folder's owner only.

    Processes that are given the same folder share one server. It stops when the last of them leaves or dies.
    It runs the machine's own PostgreSQL. If there is none, the `postgres` extra downloads conda-forge's on first use.
    Set `BIKESCHED_POSTGRES_BIN` to a folder of binaries to choose another.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise WrongType(f"folder must be a path, not {type(folder).__name__}")
        if not os.fspath(folder) or "\0" in os.fspath(folder) or "://" in os.fspath(folder):
            raise InvalidArgument("folder must be the path of a folder: not empty, and not a DSN")
        self.folder = Path(folder).expanduser().absolute()

    def __repr__(self) -> str:
        return f"Embedded({str(self.folder)!r})"

    @contextmanager
    def running_sync(self) -> Iterator[str]:
        """Start or join the server, and give its DSN. Entering and leaving both block."""
        if os.name != "posix":
            raise UsageError("Embedded needs Linux or macOS; on this system, pass the DSN of a PostgreSQL server")
        from bikesched._embedded.sharing import using_server  # imports modules that Windows lacks

        with using_server(self.folder) as socket_folder:
            yield f"postgresql://postgres@/postgres?host={quote(socket_folder)}&port=5432"

    @asynccontextmanager
    async def running(self) -> AsyncIterator[str]:
        """Start or join the server, and give its DSN. One task may enter and another leave."""
        loop = asyncio.get_running_loop()
        stack = ExitStack()
        # One thread does both, so if the caller is cancelled during the start, the stop runs after the start ends.
        thread = ThreadPoolExecutor(1, "bikesched-embedded")
        try:
            yield await loop.run_in_executor(thread, stack.enter_context, self.running_sync())
        finally:
            try:
                stopped = loop.run_in_executor(thread, stack.close)
            except RuntimeError:  # the interpreter is exiting, and its threads have been joined
                stack.close()
            else:
                thread.shutdown(wait=False)
                with anyio.CancelScope(shield=True):
                    await asyncio.shield(stopped)
