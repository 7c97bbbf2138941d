"""Read by mypy, never run. An ignore that is not needed is an error, so each of them shows a mistake being caught."""

from datetime import timedelta
from functools import partial
from typing import assert_type

import asyncpg

from bikesched import ErrorInfo, Job, JobCancelled, JobFailed, TypedEvent, TypedJob

CHILD = TypedJob("child", int, str)
PAID = TypedEvent("paid", float)


async def fetch(number: int) -> str:
    return ""


def compute(number: int) -> bytes:
    return b""


async def undo(result: str) -> None:
    pass


async def default(error: ErrorInfo) -> str:
    return ""


async def status() -> str | None:
    return None


async def insert(connection: "asyncpg.Connection[asyncpg.Record]", number: int) -> int:
    return number


async def handler(job: Job[int]) -> None:
    assert_type(job.payload, int)
    assert_type(await job.step("a", fetch, 1), str)
    assert_type(await job.step("a", partial(fetch, 1)), str)
    assert_type(await job.step("a", lambda: fetch(1)), str)
    assert_type(await job.step("a", fetch, 1, compensate=undo, fallback=default, timeout=3), str)
    assert_type(await job.step("a", compute, 1), bytes)
    assert_type(await job.step("a", compute, 1, returns=float), float)
    assert_type(await job.transaction("a", insert, 1), int)
    assert_type(await job.poll("a", status, every=timedelta(seconds=1)), str)
    assert_type(await job.wait_for_event("a", PAID, 1), float)
    assert_type(await job.call("a", CHILD, 1), str)
    assert_type(await (await job.spawn("a", CHILD, 1)).result(), str)
    assert_type(await job.map("a", CHILD, [1], parallelism=2), list[str])
    assert_type(await job.map("a", CHILD, [1], return_exceptions=True), list[str | JobFailed | JobCancelled])

    await job.step("a", fetch, "1")  # type: ignore[arg-type]
    await job.step("a", fetch)  # type: ignore
    await job.step("a", compute, 1, compensate=undo)  # type: ignore[arg-type]
    await job.transaction("a", insert, "1")  # type: ignore[arg-type]
    await job.call("a", CHILD, "1")  # type: ignore[misc]
    await job.call("a", CHILD)  # type: ignore[arg-type]
    await job.publish("a", PAID, 1, "free")  # type: ignore[misc]
