"""The plugin as users meet it: in a pytest process of its own, under each async plugin."""

import os
import subprocess
import sys

import pytest

from tests.support.databases import dsn_with

SUITE = """
import asyncio, asyncpg, pytest
from bikesched import Bikesched, Retry

bikesched = Bikesched()

def divide() -> float:
    return 1 / 0

@bikesched.handler("nap", retry=Retry(attempts=1))
async def nap(job):
    await job.sleep("nap", 86400)
    if job.payload:
        await job.step("divide", divide)

async def scenario(bikesched_harness, fails=False):
    harness = await bikesched_harness(bikesched)
    handle = await bikesched.schedule(nap, fails, idempotency_key="the same in each test")
    assert handle.created
    await harness.advance(86400)
    assert (await handle.info()).state == "succeeded"
"""
ASYNC_TESTS = """
@pytest.mark.parametrize("fails", [False, False, True])
async def test_nap(bikesched_harness, fails):
    await scenario(bikesched_harness, fails)

async def test_one_database(bikesched_harness, bikesched_dsn):
    connection = await asyncpg.connect(bikesched_dsn)
    assert await connection.fetchval("SELECT to_regclass('bikesched_jobs')") is None
    await scenario(bikesched_harness)
    assert await connection.fetchval("SELECT count(*) FROM bikesched_jobs") == 1
    await connection.close()
"""
PLAIN_TESTS = """
@pytest.mark.parametrize("fails", [False, False, False, True])
def test_nap(bikesched_harness, fails):
    asyncio.run(scenario(bikesched_harness, fails))
"""
ON_ANYIO = "pytestmark = pytest.mark.anyio\n@pytest.fixture\ndef anyio_backend(): return 'asyncio'"
# xdist kills a worker that is slow to exit once it has reported its end.
KILLED_BY_XDIST = """
import os

def pytest_unconfigure(config):
    if hasattr(config, "workerinput"):
        os._exit(0)
"""
MODES = {
    "strict": ("pytestmark = pytest.mark.asyncio" + ASYNC_TESTS, []),
    "session loop": ("pytestmark = pytest.mark.asyncio(loop_scope='session')" + ASYNC_TESTS, []),
    "auto with xdist": (ASYNC_TESTS, ["--asyncio-mode=auto", "-n2"]),
    "anyio": (ON_ANYIO + ASYNC_TESTS, ["-pno:asyncio"]),
    "no async plugin": (PLAIN_TESTS, ["-pno:asyncio", "-pno:anyio"]),
}


@pytest.mark.parametrize("mode", MODES)
async def test_each_test_has_a_database_and_a_failure_shows_the_traceback(mode, tmp_path, dsn, db):
    tests, options = MODES[mode]
    (tmp_path / "test_suite.py").write_text(SUITE + tests)
    (tmp_path / "conftest.py").write_text(KILLED_BY_XDIST)
    if mode == "no async plugin":
        (tmp_path / "pytest_asyncio.py").write_text("raise ImportError")
    role = await db.fetchval("SELECT current_database()")
    await db.execute(f"CREATE ROLE {role} LOGIN CREATEDB PASSWORD 'p@ss'")
    environment = os.environ | {"BIKESCHED_TEST_DSN": dsn_with(dsn, user=role, password="p@ss")}
    command = [sys.executable, "-m", "pytest", "-q", "--show-capture=no", *options]
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout

    assert "1 failed, 3 passed in" in output, output
    report = output.partition("Errors in jobs")[2]
    assert "(nap), step 'divide', attempt 1" in report
    assert "return 1 / 0" in report
    await db.execute(f"DROP ROLE {role}")  # refused if it still owns a database
