"""What release 0.1 left in mid-flight opens whole. The states are in `cases`; `cases.base.Case` explains the phases."""

import json
import os
from datetime import timedelta

import pytest

from bikesched.testing import Harness
from tests.support.processes import PROJECT
from tests.support.waiting import until
from tests.upgrade import ledger
from tests.upgrade.cases import CASES, node
from tests.upgrade.snapshot import all_jobs, snapshot


@pytest.fixture
async def left_by_0_1(dsn, spawn, version_1, tmp_path, monkeypatch):
    """Fills the database by 0.1's own code, and gives that release's snapshot of it."""
    monkeypatch.setenv("BIKESCHED_DSN", dsn)
    monkeypatch.setenv("UPGRADE_FOLDER", str(tmp_path))
    env = {"PYTHONPATH": f"{version_1}{os.pathsep}{PROJECT}", "UPGRADE_RELEASE": "old"}

    worker = spawn("tests.upgrade.old_release", "worker", env=env, cwd=version_1)
    await worker.wait_for_output("all jobs are in mid-flight", timeout=60)
    worker.kill()
    producer = spawn("tests.upgrade.old_release", "producer", env=env, cwd=version_1)
    assert await producer.wait(timeout=60) == 0
    yield json.loads((tmp_path / "snapshot").read_text())
    await node.stop()


async def test_jobs_in_mid_flight_finish_after_the_upgrade(left_by_0_1, dsn):
    await node.start(work=False)
    assert await snapshot(node) == left_by_0_1
    await node.stop()

    async with node:
        await until(none_is_running, timeout=60)  # the killed node's jobs have been recovered

    async with Harness(node, dsn=dsn) as harness:
        await harness.settle()
        assert {case.name: tuple(case.calls("new")) for case in CASES} == {case.name: case.at_once for case in CASES}
        await for_each_case(lambda case: case.resume())
        await harness.advance(timedelta(days=30))
        await for_each_case(judge)
        assert not await all_jobs(node, state=["scheduled", "running", "waiting"])


async def none_is_running():
    return not await all_jobs(node, state="running")


async def judge(case):
    assert tuple(case.calls("new")) == case.at_once + case.later
    last_keys = {call.name: call.key for call in ledger.calls(case.name, "old")}
    used_keys = {call.key for call in ledger.calls(case.name, "old")} - {None}
    for call in ledger.calls(case.name, "new"):
        if call.name in case.new_keys or call.name not in last_keys:
            assert call.key not in used_keys
        elif call.name not in case.any_keys:
            assert call.key == last_keys[call.name]
    await case.check()


async def for_each_case(action):
    """Reports every case that fails, and not only the first."""
    errors = []
    for case in CASES:
        try:
            await action(case)
        except Exception as error:
            error.add_note(f"in the case {case.name}")
            errors.append(error)
    if errors:
        raise ExceptionGroup("some cases failed", errors)
