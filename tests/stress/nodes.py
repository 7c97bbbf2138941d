"""Node processes. They are forked from a server that has the imports done, so that a restart costs milliseconds."""

import asyncio
import logging
import multiprocessing
import os
import signal
import time
from contextlib import closing

from bikesched import Bikesched
from tests.stress.ledger import Ledger
from tests.stress.workload import Workload
from tests.support.waiting import until
from tests.upgrade import next_release

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload([__name__, "anyio._backends._asyncio"])  # anyio imports it only at first use


class Node:
    """A place in the cluster, filled by one process after another. Its name is also a queue that it alone serves."""

    def __init__(self, name, ledger, settings):
        self.name = name
        self.settings = settings
        self.version = 1  # of the handlers
        self.release = None  # the folder with the SQL of another release of bikesched
        self.pid = None
        self._ledger = ledger
        self._process = None

    async def start(self, is_harmed=lambda: False):
        """A job may kill or wedge the process before it says that it is ready. `is_harmed` allows for that."""
        self._process = processes.Process(
            target=_main, args=(self.name, self._ledger.folder, self.version, self.release, self.settings)
        )
        self._process.start()
        self.pid = self._process.pid
        ready = self._ledger.folder / f"{self.pid}.ready"
        await until(lambda: ready.exists() or not self.alive or is_harmed(), 60)
        assert self.alive or is_harmed(), f"{self.name} did not start:\n{self.log[-3000:]}"

    @property
    def alive(self):
        return self._process is not None and self._process.is_alive()

    @property
    def log(self):
        return (self._ledger.folder / f"{self.name}.log").read_text()

    async def stop(self):
        self._process.terminate()
        await until(lambda: not self.alive, 60)
        assert self._process.exitcode == 0, f"{self.name} did not stop cleanly:\n{self.log[-3000:]}"

    def kill(self):
        if self.alive:
            self._ledger.note("killed", self.pid)
            self._process.kill()
            self._process.join()

    async def pause(self, meanwhile):
        """SIGSTOP until `meanwhile` is done, then SIGCONT."""
        began = time.monotonic()
        os.kill(self.pid, signal.SIGSTOP)
        try:
            await meanwhile
        finally:
            os.kill(self.pid, signal.SIGCONT)
            self._ledger.note("paused", self.pid, began)


def _main(name, folder, version, release, settings):
    if release is not None:
        next_release.become(release)
    with (folder / f"{name}.log").open("ab") as log:
        os.dup2(log.fileno(), 2)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(process)d %(levelname)s %(message)s", force=True)
    with closing(Ledger(folder)) as ledger:
        asyncio.run(_serve(name, ledger, version, settings))


async def _serve(name, ledger, version, settings):
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, stopping.set)
    loop.add_reader(multiprocessing.parent_process().sentinel, os._exit, 1)  # never outlive the suite
    bikesched = Bikesched(node_name=name, queues=["default", name], **settings)
    bikesched.include(Workload(ledger, settings["database"], settings["schema"], version).handlers())
    async with bikesched:
        (ledger.folder / f"{os.getpid()}.ready").touch()
        await stopping.wait()
