"""The application that the tests' workers run."""

import asyncio
import os
import time
from contextlib import suppress

from pydantic import BaseModel

from bikesched import Bikesched, Job

bikesched = Bikesched(node_timeout=5, shutdown_timeout=float(os.environ.get("SHUTDOWN_TIMEOUT", 60)))


class Mail(BaseModel):
    to: str


@bikesched.handler("mail", queue="mail")
async def mail(job: Job[Mail]) -> str:
    return job.payload.to


@bikesched.handler("pid")
async def pid(job: Job[None]) -> int:
    return os.getpid()


@bikesched.handler("until-file")
async def until_file(job: Job[str]) -> str:
    print("handler is running")
    while not os.path.exists(job.payload):
        await asyncio.sleep(0.02)
    return "finished"


@bikesched.handler("stubborn")
async def stubborn(job: Job[None]) -> None:
    print("handler is running")
    while True:
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(60)


@bikesched.handler("blocking")
async def blocking(job: Job[None]) -> None:
    print("handler is running")
    time.sleep(600)


@bikesched.handler("stop-the-node")
async def stop_the_node(job: Job[None]) -> None:
    await bikesched.stop()
