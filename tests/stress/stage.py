"""One scenario's tables, nodes, callers and ledger."""

import asyncio
import re
import secrets
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path
from random import Random

import asyncpg

from bikesched import Bikesched
from tests.stress.checker import BALLAST, Checker
from tests.stress.ledger import Ledger
from tests.stress.nodes import Node
from tests.stress.report import Report
from tests.stress.servers import Postgres
from tests.stress.traffic import Traffic
from tests.support.proxy import Proxy
from tests.support.waiting import until

NODE_TIMEOUT = 2
SLACK = 2  # seconds: for a dead node's jobs after node_timeout, and for work after the database's return
NEVER = 3600  # as a poll_interval: so that polling cannot hide a lost notification
TROUBLE = re.compile(r".*(?:service .* failed|never retrieved|Exception in callback).*")


@dataclass
class Trial:
    """What a scenario is given. Jobs that make no progress for `progress_timeout` seconds count as lost."""

    postgres: Postgres
    report: Report
    random: Random
    scale: float
    progress_timeout: float = 30

    def scaled(self, full, least=1):
        return max(round(full * self.scale), least)

    def stage(self, **options):
        return Stage(self, **options).running()


class Stage:
    """Inside `running()` the callers send the mixed workload. On leaving, it is drained and checked.

    Nodes and callers connect to `dsn`. With `proxied`, each connects through a proxy of its own.
    `prepare` is awaited with the stage once the tables exist. Other settings go to the nodes.
    """

    def __init__(self, trial, *, dsn=None, nodes=3, load=1, proxied=False, prepare=None, **settings):
        self.trial = trial
        self.report = trial.report
        self.settings = {"schema": "jobs", "node_timeout": NODE_TIMEOUT, "poll_interval": NEVER} | settings
        self.node_timeout = self.settings["node_timeout"]
        self.restart_within = self.node_timeout + SLACK
        self.nodes = []
        self.proxies = {}
        self._dsn = dsn or trial.postgres.dsn("app")
        self._node_count = nodes
        self._load = load
        self._proxied = proxied
        self._prepare = prepare

    @asynccontextmanager
    async def running(self):
        async with AsyncExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bikesched-ledger-")))
            self.ledger = stack.enter_context(closing(Ledger(folder)))
            await self._create_tables()
            for name in (f"node{n}" for n in range(self._node_count)):
                self.nodes.append(Node(name, self.ledger, {"database": self._route(name, stack), **self.settings}))
                stack.callback(self.nodes[-1].kill)
            await asyncio.gather(*(node.start() for node in self.nodes))
            dsn = self._route("callers", stack)
            self.client = await stack.enter_async_context(Bikesched(dsn, work=False, **self.settings))
            self.traffic = Traffic(self.client, dsn, self.ledger, Random(self.trial.random.random()))
            stop = asyncio.Event()
            mixed = asyncio.create_task(self.traffic.mixed(stop, self._load))
            stack.push_async_callback(asyncio.wait, [mixed])
            stack.callback(mixed.cancel)
            await asyncio.sleep(1)
            yield self
            await asyncio.sleep(0.5)
            stop.set()
            await self._finish(mixed)

    @asynccontextmanager
    async def connection(self, user="postgres"):
        """A direct connection to the server, which no network fault affects."""
        search_path = {"search_path": self.settings["schema"]}
        connection = await asyncpg.connect(self.trial.postgres.dsn(user), server_settings=search_path)
        try:
            yield connection
        finally:
            connection.terminate()

    async def hold(self, name="held", **options):
        """Start a job that runs until it is released. Returns its handle, its node and the function to release it."""
        gate = self.ledger.folder / secrets.token_hex(4)
        handle = await self.traffic.schedule(name, gate.name, **options)
        pid, *_ = await until(lambda: self.holders(handle), 60)
        return handle, next(node for node in self.nodes if node.pid == pid), gate.touch

    def holders(self, handle):
        """The processes that have run a held job."""
        return [entry.pid for entry in self.ledger.read("held") if entry.subject == str(handle.id)]

    async def round_trip(self, node):
        """Seconds to schedule a job for that node and have its result."""
        began = time.monotonic()
        await self.traffic.result(await self.traffic.schedule("plain", queue=node.name, priority=1), 60)
        return time.monotonic() - began

    async def expect_resumption(self):
        """Call the moment that the database is back. Work has resumed when every node has done a new job."""
        took = max(await asyncio.gather(*map(self.round_trip, self.nodes)))
        self.report.worst("seconds until every node works again", took, at_most=SLACK)

    async def _drain(self, connection):
        """Wait until no job but the recurrence's is live. Give up if the number of live jobs stops falling."""
        live = f"""SELECT count(*) FROM bikesched_jobs
                   WHERE state IN ('scheduled', 'running', 'waiting') AND name NOT IN ('tick', '{BALLAST}')"""
        fewest, since = float("inf"), time.monotonic()
        while (count := await connection.fetchval(live)) and time.monotonic() < since + self.trial.progress_timeout:
            if count < fewest:
                fewest, since = count, time.monotonic()
            await asyncio.sleep(0.5 if count > 10_000 else 0.1)

    def _route(self, name, stack):
        if not self._proxied:
            return self._dsn
        self.proxies[name] = stack.enter_context(Proxy(self._dsn))
        return self.proxies[name].dsn

    async def _create_tables(self):
        owners_way = self._dsn if self.settings.get("migrate", True) else self.trial.postgres.dsn("app")
        await Bikesched(owners_way, schema=self.settings["schema"]).migrate()
        async with self.connection("app") as connection:
            await connection.execute(Path(__file__).with_name("workload.sql").read_text())
        if self._prepare is not None:
            await self._prepare(self)

    async def _finish(self, mixed):
        calm_since = time.monotonic()
        if (await asyncio.wait([mixed], timeout=self.trial.progress_timeout))[0]:
            mixed.result()
        else:
            self.report.violation("no answer", "a caller was still waiting")
        async with self.connection() as connection:
            await self._drain(connection)
            try:
                await until(
                    lambda: any(t.at > calm_since for t in self.ledger.read("tick")), self.trial.progress_timeout
                )
            except AssertionError:
                self.report.violation("recurrence", "it stopped")
            for node in self.nodes:
                assert node.alive, f"{node.name} died by itself:\n{node.log[-3000:]}"
            await asyncio.gather(*(node.stop() for node in self.nodes))
            for node in self.nodes:
                if found := TROUBLE.search(log := node.log):
                    self.report.violation("unhandled error", log[found.start() :][:1500])
            await Checker(self.ledger, self.report, self.restart_within).check(connection)
