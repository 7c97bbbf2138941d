"""Plain `def` jobs that do nothing, beside Celery on Redis. Needs `redis-server`, which it starts on loopback.

Redis keeps nothing on disk and Celery stores no outcome, while bikesched commits each one. Celery is given its best of
several pools. As in the race, the jobs are stored first, and the clock starts with the first handler.
"""

import asyncio
import os
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path

from benchmarks.contest import Contest, Entry, Setup
from benchmarks.process import CORES, call_in_process, running
from benchmarks.results import Sample
from benchmarks.server import connected
from benchmarks.systems import OURS
from benchmarks.systems.base import Kind, Probe, fields
from benchmarks.trial import TIMEOUT, Trial, WrongResult
from benchmarks.workloads import work_off

CELERY = "celery"
JOBS, CELERY_JOBS = 40_000, 10_000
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


async def celery_rate(pool: str, jobs: int, unused_dsn: str) -> Sample:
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
        return Sample(jobs / float(max(times) - min(times)), jobs)


async def our_rate(threads: int | None, jobs: int, dsn: str) -> Sample:
    from benchmarks.systems.bikesched import BlockingAdapter  # here, so that a peer's process never loads bikesched

    system = BlockingAdapter(dsn, Kind.PLAIN, Probe())
    system.threads = threads
    await system.connect()
    async with connected(dsn) as database:
        return await work_off(Trial(OURS, system, database, jobs, seconds=0))


class BesideCelery(Contest):
    async def entries(self, setup: Setup) -> dict[str, Entry]:
        entries = {}
        if OURS in setup.systems:
            for threads in (None, 20):
                measure = partial(call_in_process, our_rate, threads, setup.scaled(JOBS))
                entries[f"{OURS}, `threads={threads}`"] = Entry(measure)
        if CELERY in setup.systems:
            setup.describe(
                CELERY, "on a Redis that keeps nothing on disk, with hiredis, a large prefetch and no results"
            )
            for pool in POOLS:
                measure = partial(call_in_process, celery_rate, pool, setup.scaled(CELERY_JOBS))
                entries[f"{CELERY}, {pool}"] = Entry(measure, short=True, on_postgres=False)
        return entries


CONTESTS = {CELERY: BesideCelery("Plain `def` jobs", goal=2)}
