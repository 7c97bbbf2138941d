"""replay=True fails the handlers that are unsafe to replay, and no others."""

import asyncio
import itertools
import uuid
from dataclasses import dataclass, field
from functools import partial

import pytest

from bikesched import Bikesched, JobFailed, PermanentError, StepFailed

counter = itertools.count()


async def echo(value: object = None) -> None:
    pass


async def refuse() -> None:
    raise PermanentError("no")


@pytest.fixture
async def run(bikesched_harness):
    app = Bikesched()
    harness = await bikesched_harness(app, replay=True)
    app.handler("child")(echo)

    async def run(handler):
        handle = await app.schedule(app.handler(handler.__name__)(handler))
        await harness.advance(3600)
        return await handle.result(0)

    return run


async def test_the_handler_restarts_after_every_step_and_no_step_repeats(run):
    trace = []

    async def handler(job):
        trace.append("top")
        await job.step("a", trace.append, "a")
        with pytest.raises(StepFailed):
            await job.step("b", refuse)
        await job.now("c")
        trace.append("end")
        return job.attempt

    assert await run(handler) == 1
    assert trace == ["top", "a", "top", "top", "top", "end"]


async def test_unsafe_handlers_fail_and_say_why(run):
    runs = itertools.count()

    async def argument(job):
        await job.step("charge", echo, {"key": uuid.uuid4()})

    async def keyword(job):
        await job.step("charge", partial(echo, value=next(counter)))

    async def name(job):
        await job.step(f"charge-{next(counter)}", echo)

    async def branch(job):
        if next(runs) == 0:
            await job.step("charge", echo)

    async def event_key(job):
        await job.wait_for_event("paid", "paid", uuid.uuid4(), timeout=60)

    async def child_payload(job):
        await job.call("child", "child", [next(counter)])

    for handler, message in {
        argument: r"step 'charge' other arguments: args\[0\]\['key'\] was UUID",
        keyword: r"partial.keywords\['value'\] was \d+, and is now",
        name: r"skipped the recorded step 'charge-\d+' and went on to the new step",
        branch: "skipped the recorded step 'charge' and returned",
        event_key: "step 'paid' other arguments: key was",
        child_payload: r"payload\[0\] was",
    }.items():
        with pytest.raises(JobFailed, match=f"ReplayError.*{message}"):
            await run(handler)


async def test_branches_clients_and_fakes_are_safe(run):
    @dataclass
    class Fake:
        calls: list = field(default_factory=list)

    async def note(fake: Fake, client: object, n: float) -> None:
        fake.calls.append(n)

    fake = Fake()

    async def handler(job):
        async def branch(n):
            await job.step(f"first-{n}", note, fake, object(), n)
            await job.sleep(f"pause-{n}", n)
            await job.step(f"second-{n}", note, fake, object(), n)

        await asyncio.gather(*map(branch, range(3)))
        await job.step("nan", echo, float("nan"))
        await (await job.spawn("spawned", "child")).result()
        await job.map("mapped", "child", (n for n in range(2)))

    await run(handler)
    assert sorted(fake.calls) == [0, 0, 1, 1, 2, 2]
