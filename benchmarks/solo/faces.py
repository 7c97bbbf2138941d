"""The other interfaces: a caller's connection, SQLAlchemy, the blocking API, metrics and the test harness."""

import asyncio
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

from prometheus_client import CollectorRegistry
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

from benchmarks.server import connected
from benchmarks.solo.figures import Figure
from benchmarks.solo.load import PLAIN, rate_of, work_off_rate
from benchmarks.systems.bikesched import payload
from bikesched import Bikesched
from bikesched.contrib import prometheus

ROUNDS = 3


async def callers(dsn: str, scale: float) -> list[Figure]:
    """One caller at a time, each call committed."""
    engine = create_async_engine(dsn.replace("postgresql://", "postgresql+asyncpg://"))
    sessions, seconds, blocking = async_sessionmaker(engine), scale, Bikesched(dsn, work=False)
    async with Bikesched(dsn, work=False) as node, connected(dsn) as connection:

        async def in_transaction(number: int) -> None:
            async with connection.transaction():
                await node.schedule(PLAIN, payload(number), connection=connection)

        async def in_session(number: int) -> None:
            async with sessions.begin() as session:
                await node.schedule(PLAIN, payload(number), connection=session)

        def blocking_rate(face: Bikesched) -> float:
            began, calls = time.monotonic(), 0
            while time.monotonic() - began < seconds:
                face.sync.schedule(PLAIN, payload(calls := calls + 1))
            return calls / (time.monotonic() - began)

        ways = {
            "`schedule`": lambda: rate_of(lambda n: node.schedule(PLAIN, payload(n)), itertools.count(), 1, seconds),
            "In an asyncpg transaction": lambda: rate_of(in_transaction, itertools.count(), 1, seconds),
            "In a SQLAlchemy session": lambda: rate_of(in_session, itertools.count(), 1, seconds),
            "`sync.schedule` from a thread of a started app": lambda: asyncio.to_thread(blocking_rate, node),
            "`sync.schedule` by itself": lambda: asyncio.to_thread(blocking_rate, blocking),
            "`publish`": lambda: rate_of(lambda n: node.publish("event", n), itertools.count(), 1, seconds),
        }
        rounds = [[await way() for way in ways.values()] for _ in range(ROUNDS)]
    plain, *others = map(statistics.median, zip(*rounds, strict=True))
    titles = list(ways)
    return [Figure(titles[0], plain, "/s")] + [
        Figure(title, rate, "/s", at_least=plain / 2) for title, rate in zip(titles[1:], others, strict=True)
    ]


async def metrics(dsn: str, scale: float) -> list[Figure]:
    def instrument(node: Bikesched) -> None:
        prometheus.instrument(node, CollectorRegistry())

    jobs = int(40_000 * scale)
    ratios = [await work_off_rate(dsn, jobs, instrument) / await work_off_rate(dsn, jobs) for _ in range(5)]
    return [
        Figure("What Prometheus metrics cost", (1 - statistics.median(ratios)) * 100, "% of throughput", at_most=10)
    ]


async def harness(dsn: str, scale: float) -> list[Figure]:
    """Each time is a whole test's, with its set-up and teardown."""
    with tempfile.TemporaryDirectory() as folder:
        report, cases = Path(folder, "report.xml"), Path(__file__).with_name("harness_cases.py")
        command = [sys.executable, "-m", "pytest", "-q", cases, f"--junitxml={report}"]
        subprocess.run(command, check=True, env=os.environ | {"BIKESCHED_TEST_DSN": dsn})
        _, *starts, year = [float(case.attrib["time"]) for case in ElementTree.parse(report).iter("testcase")]
    return [
        Figure("An empty test on the harness, after the first", statistics.median(starts) * 1000, "ms", at_most=150),
        Figure("A test that advances a daily job by a year", year, "s", at_most=5),
    ]


MEASUREMENTS = [callers, metrics, harness]
