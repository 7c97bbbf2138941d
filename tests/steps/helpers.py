"""What the tests of steps, sagas and children share."""

import asyncio

import anyio
import pytest

from bikesched import JobFailed, PermanentError
from tests.support.nodes import QUICK

PATIENCE = 30


async def start(node, handler, payload=None, **options):
    """Declare the handler under its own name, with quick retries, and schedule one job."""
    return await node.schedule(declare(node, handler, **options), payload)


def declare(node, handler, **options):
    return node.handler(handler.__name__, **{"retry": QUICK, **options})(handler)


async def result_of(node, handler, payload=None, **options):
    return await (await start(node, handler, payload, **options)).result(PATIENCE)


async def error_of(handle):
    with pytest.raises(JobFailed) as caught:
        await handle.result(PATIENCE)
    return caught.value.error


async def note(log, entry):
    log.append(entry)
    return entry


async def refuse(reason="no"):
    raise PermanentError(reason)


async def gather(*branches):
    await asyncio.gather(*(branch() for branch in branches))


async def gather_exceptions(*branches):
    await asyncio.gather(*(branch() for branch in branches), return_exceptions=True)


async def task_group(*branches):
    async with asyncio.TaskGroup() as group:
        for branch in branches:
            group.create_task(branch())


async def anyio_group(*branches):
    async with anyio.create_task_group() as group:
        for branch in branches:
            group.start_soon(branch)


SIDE_BY_SIDE = [gather, task_group, anyio_group]
