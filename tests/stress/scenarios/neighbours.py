"""Jobs, callers and operators that behave badly, beside those that do not."""

import asyncio
import itertools
import time
from contextlib import asynccontextmanager
from dataclasses import replace

from tests.stress.job_kinds import open_snapshot
from tests.stress.scenarios.sizes import MAX_PAYLOAD
from tests.stress.servers import SteppingPostgres
from tests.support.waiting import until

NODE_TIMEOUT = 4
BACKLOG = 3000
ROWS_TO_LOCK = (
    *(f"bikesched_jobs WHERE state = '{state}' AND name = '{name}'" for state, name in [
        ("scheduled", "plain"), ("running", "slow"), ("scheduled", "grouped"), ("scheduled", "limited"),
        ("waiting", "waiter"), ("waiting", "transfer"), ("waiting", "family"), ("succeeded", "child"),
    ]),
    "bikesched_steps WHERE state = 'waiting'",
    *(f"bikesched_{table}" for table in [
        "events", "waits", "inbox", "idempotency_keys", "nodes", "handlers", "recurrences", "starts", "rivals",
        "bookmarks", "clock_steps",
    ]),
)  # fmt: skip


async def hostile_neighbour(trial):
    """Long locks, the largest values, wedged and crashing handlers, clock steps and an old snapshot, all at once."""
    await trial.postgres.crash()  # each run gets a server whose clock can be set, since that costs some speed
    calm = await _throughput(trial, troubles=())
    troubled = await _throughput(trial, (_locks, _large_values, _bad_handlers, _clock_steps, _snapshot))
    trial.report.measure("untouched jobs a second, when calm", round(calm))
    trial.report.measure("untouched jobs a second", round(troubled))
    trial.report.measure("ratio", troubled / calm, at_least=0.7)


async def _throughput(trial, troubles):
    """Jobs begun a second, while there is always a backlog of plain ones and the troubles go on."""
    async with (
        SteppingPostgres.fresh() as postgres,
        replace(trial, postgres=postgres).stage(node_timeout=NODE_TIMEOUT) as stage,
        asyncio.TaskGroup() as tasks,
    ):
        stage.restart_within = None  # a dead node's job may be among those that are locked
        began, before, sent = time.monotonic(), len(stage.ledger.read("begin")), 0
        deadline = began + trial.scaled(40, least=5)
        for trouble in troubles:
            tasks.create_task(trouble(stage, deadline))
        while (now := time.monotonic()) < deadline:
            if sent - (done := len(stage.ledger.read("begin")) - before) < BACKLOG:
                await stage.traffic.flood(1000)
                sent += 1000
            else:
                await asyncio.sleep(0.02)
        return done / (now - began)


async def _locks(stage, deadline):
    """Five operators, each of whom keeps locking a few rows and leaving the transaction open."""
    random = stage.trial.random
    targets = itertools.cycle(random.sample(ROWS_TO_LOCK, len(ROWS_TO_LOCK)))

    async def operator():
        async with stage.connection() as connection:
            while (left := deadline - time.monotonic()) > 0:
                async with connection.transaction():
                    for rows in itertools.islice(targets, 4):
                        await connection.execute(f"SELECT FROM {rows} LIMIT 2 FOR UPDATE SKIP LOCKED")
                    await asyncio.sleep(min(random.uniform(0.5, 2) * NODE_TIMEOUT, left))

    await asyncio.gather(*(operator() for _ in range(5)))


async def _large_values(stage, deadline):
    """A payload of the largest size, and an event of that size that many jobs wait for."""
    largest = "x" * (MAX_PAYLOAD - 2)  # with its quotes
    while (left := deadline - time.monotonic()) > 0:
        key = f"{left:.3f}".ljust(500, "k")
        await stage.traffic.schedule("plain", largest, reference=key, idempotency_key=key)
        for _ in range(3):
            await stage.traffic.schedule("listener", key)
        await stage.client.publish("news", key, largest)
        await asyncio.sleep(min(10, left))


async def _bad_handlers(stage, deadline):
    """On a node that runs everyone else's jobs too. It is replaced when it has died or wedged, as by a supervisor."""
    node, ledger = stage.nodes[0], stage.ledger

    def is_down():
        wedged = [entry.at for entry in ledger.read("harmful") if entry.pid == node.pid]
        return not node.alive or any(at < time.monotonic() - NODE_TIMEOUT / 2 for at in wedged)

    async with _cancelled_afterwards(stage) as handles:
        for name in ("crashing", "wedged"):
            handles.append(await stage.traffic.schedule(name, queue=node.name, priority=1))
            await until(is_down, 60)
            await _replace(stage, node)
        while time.monotonic() < deadline:
            await asyncio.sleep(0.1)
            if is_down():
                await _replace(stage, node)
    await _replace(stage, node)  # it may have begun one of them just before the cancel


@asynccontextmanager
async def _cancelled_afterwards(stage):
    """Those that have not failed by then are cancelled, or the scenario would have to wait for all their crashes."""
    handles = []
    yield handles
    for handle in handles:
        stage.ledger.note("doomed", handle.id)
        await stage.traffic.cancel(handle)


async def _replace(stage, node):
    if not node.alive:
        stage.ledger.note("killed", node.pid)
    node.kill()
    await node.start(lambda: any(entry.pid == node.pid for entry in stage.ledger.read("harmful")))


async def _clock_steps(stage, deadline):
    """Seconds and minutes, either way. It ends ahead, so that no timer is left waiting for the clock to catch up."""
    postgres = stage.trial.postgres

    def step(seconds):
        postgres.step_clock(seconds)
        stage.ledger.note("clock", postgres.offset)

    for seconds in itertools.cycle([-3, 60, 3, -60]):
        if (left := deadline - time.monotonic()) <= 0:
            break
        step(seconds)
        await asyncio.sleep(min(stage.trial.random.uniform(1.5, 3), left))
    step(60 - postgres.offset)


async def _snapshot(stage, deadline):
    async with open_snapshot(stage.trial.postgres.dsn()):
        await asyncio.sleep(deadline - time.monotonic())
