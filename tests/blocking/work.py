"""Functions for worker processes, and an application that the tests also run as a script and as a worker."""

import asyncio
import ctypes
import logging
import multiprocessing
import os
import resource
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel

from bikesched import Bikesched, BlockingJob, Limit, PermanentError, Rate, RetryAfter, Stream, current_job, current_step

WORDS = Stream("words", str)
TOKENS = Limit("tokens", rate=Rate(100, per=60))
TRACE = []

app = Bikesched()


class Size(BaseModel):
    width: int


class Declined(PermanentError):
    def __init__(self, card, *, code):
        super().__init__(f"{card} declined with {code}")
        self.code = code
        self.lock = threading.Lock()


@app.handler("halve", process=True)
def halve(job: BlockingJob[Size]) -> Size:
    job.progress(1, 1, job.reference)
    if job.payload.width % 2:
        raise Declined("odd", code=51)
    return Size(width=job.payload.width // 2)


@app.handler("spin", process=True)
def spin_for_ever(job: BlockingJob[str]) -> None:
    spin(job.payload)


def spin(path):
    """Start a child and a daemon, write down all pids, and never release the GIL again."""
    child = subprocess.Popen(["sleep", "100"])
    daemon = subprocess.run(["sh", "-c", "sleep 100 >&- & echo $!"], stdout=subprocess.PIPE, start_new_session=True)
    Path(path + ".new").write_text(f"{os.getpid()} {os.getppid()} {child.pid} {int(daemon.stdout)}")
    os.rename(path + ".new", path)
    ctypes.PyDLL(None).sleep(100)


def crash(how):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if how == "segfault":
        ctypes.string_at(0)
    elif how == "memory":
        resource.setrlimit(resource.RLIMIT_DATA, (2**28, 2**28))
        bytearray(2**29)
    elif how == "kill":
        os.kill(os.getpid(), 9)


def charge_and_crash(path):
    with open(path, "a") as file:
        print(current_step().key, file=file)
    if len(Path(path).read_text().split()) == 1:
        crash("kill")
    return os.getpid()


def wait_for_file(path):
    Path(path + ".began").touch()
    while not os.path.exists(path):
        threading.Event().wait(0.005)
    return os.getpid()


def decline():
    raise Declined("visa", code=5)


def raise_local():
    class Local(KeyError):
        pass

    raise Local("gone")


def use_the_step():
    step = current_step()
    step.progress(1, 3, "first")
    step.emit(WORDS, "hello")
    logging.getLogger("work").warning("from %s", step.name)
    return [step.key, step.attempt, current_job().reference, TRACE]


def postpone_and_fork(job):
    if not TRACE:
        TRACE.append("postponed")
        job.postpone(0)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        job.progress(pool.apply(abs, (-3,)), None)
    job.step("never", print)


def overdraw():
    if not TRACE:
        TRACE.append("refused")
        raise RetryAfter(0)
    current_step().spend(TOKENS, 100)


def set_up():
    TRACE.append("setup")


@contextmanager
def wrapper():
    TRACE.append("wrapper")
    yield


async def main():
    async with app:
        print("result", await (await app.schedule(halve, Size(width=8))).result(20))
        await (await app.schedule(spin_for_ever, sys.argv[1])).result()


if __name__ == "__main__":
    asyncio.run(main())
