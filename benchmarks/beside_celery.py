"""Plain `def` jobs that do nothing, beside Celery on Redis. Needs `redis-server`, which it starts on loopback.

Redis keeps nothing on disk and Celery stores no outcome, while bikesched commits each one. Celery is given its best of
several pools. As in the race, the jobs are stored first, and the clock starts with the first handler.
"""

import asyncio
import os
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path

from benchmarks.beside import main, running
from benchmarks.process import call_in_process
from benchmarks.race import describe_machine
from benchmarks.server import describe_server, fresh_database
from benchmarks.solo.figures import Figure, table
from benchmarks.solo.load import PLAIN, TIMEOUT, settled, store, until_counted
from benchmarks.systems.base import fields
from benchmarks.systems.bikesched import Payload
from benchmarks.trial import WrongResult
from bikesched import Bikesched, BlockingJob

GOAL = 2
JOBS, CELERY_JOBS = 40_000, 10_000
CORES = os.cpu_count() or 1
QUIET = "--without-gossip --without-mingle --without-heartbeat --loglevel ERROR"
# How many workers, and their options.
POOLS = {
    "one `solo` worker": (1, "--pool solo --prefetch-multiplier 1000"),
    "a `solo` worker for each core": (CORES, "--pool solo --prefetch-multiplier 1000"),
    "`prefork`": (1, f"--pool prefork --concurrency {CORES} --prefetch-multiplier 1000"),
    "20 `threads`": (1, "--pool threads --concurrency 20 --prefetch-multiplier 0"),
}


@contextmanager
def redis_server(folder: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    with running(["redis-server", "--bind", address[0], "--port", str(address[1]), "--dir", folder, "--save", ""]):
        for _ in range(500):
            with suppress(ConnectionError), socket.create_connection(address):
                break
            time.sleep(0.01)
        yield f"redis://{address[0]}:{address[1]}"


async def celery_rate(pool: str, jobs: int) -> float:
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stamps = Path(folder, "stamps")
        os.environ.update(BENCH_BROKER=stack.enter_context(redis_server(folder)), BENCH_STAMPS=str(stamps))
        celery = import_module("benchmarks.celery_app")
        with celery.app.producer_or_acquire() as producer:
            for number in range(jobs):
                celery.task.apply_async(kwargs=fields(number), producer=producer)
        workers, options = POOLS[pool]
        command = [sys.executable, "-m", "celery", "-A", celery.__name__, "worker", *f"{QUIET} {options}".split()]
        processes = [stack.enter_context(running(command)) for _ in range(workers)]
        async with asyncio.timeout(TIMEOUT):
            while stamps.stat().st_size < jobs * celery.STAMP.size:
                if any(process.poll() is not None for process in processes):
                    raise WrongResult("a Celery worker has exited")
                await asyncio.sleep(0.05)
        times = [stamp for (stamp,) in celery.STAMP.iter_unpack(stamps.read_bytes())]
        return jobs / float(max(times) - min(times))


async def our_rate(dsn: str, threads: int | None, jobs: int) -> float:
    node, times = Bikesched(dsn, threads=threads), []

    @node.handler(PLAIN)
    def stamp(job: BlockingJob[Payload]) -> None:
        times.append(time.monotonic())

    await node.start(work=False)
    await store(node, PLAIN, jobs)
    await node.stop()
    await settled(dsn)
    async with node, asyncio.timeout(TIMEOUT):
        while len(times) < jobs:
            await asyncio.sleep(0.002)
        return jobs / (await until_counted(dsn, "succeeded", jobs) - times[0])


async def compare(server: str, rounds: int, scale: float) -> str:
    ours: dict[int | None, list[float]] = {None: [], 20: []}
    theirs: dict[str, list[float]] = {pool: [] for pool in POOLS}
    for _ in range(rounds):
        for threads, rates in ours.items():
            async with fresh_database(server) as dsn:
                rates.append(await call_in_process(our_rate, dsn, threads, max(round(JOBS * scale), 10)))
        for pool, rates in theirs.items():
            rates.append(await call_in_process(celery_rate, pool, max(round(CELERY_JOBS * scale), 10)))
    figures = [Figure(f"Celery, {pool}", statistics.median(rates), "jobs/s") for pool, rates in theirs.items()]
    best = max(figure.value for figure in figures)
    for threads, rates in ours.items():
        figures.append(Figure(f"bikesched, one node with `threads={threads}`", statistics.median(rates), "jobs/s"))
        figures.append(Figure("Its ratio to Celery's best", statistics.median(rates) / best, "x", at_least=GOAL))
    return f"{describe_machine()}, {await describe_server(server)}\n\n{table('celery', figures)}"


if __name__ == "__main__":
    main("beside_celery", __doc__, compare)
