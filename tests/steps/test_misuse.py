"""Mistakes that no retry would mend fail the job at once, and say why."""

from datetime import datetime

from bikesched import TypedEvent
from tests.steps.helpers import error_of, start


async def nothing():
    pass


async def twice(job):
    for _ in range(2):
        await job.step("x", nothing)


async def nested(job):
    await job.step("outer", job.step, "x", nothing, fallback=lambda error: None)


async def swallowed(job):
    await job.now("x")
    try:
        await job.now("x")
    except Exception:
        return


MISTAKES = [
    (twice, "'x' is used twice"),
    (swallowed, "'x' is used twice"),
    (nested, "'x' is inside step 'outer'"),
    (lambda job: job.step("x", nothing()), "without calling it"),
    (lambda job: job.step("x", nothing, amount=3), "amount is no option"),
    (lambda job: job.step("x", nothing, retry=3), "step 'x': retry"),
    (lambda job: job.step("x", nothing, timeout=0), "step 'x': timeout"),
    (lambda job: job.step("x", nothing, compensate="undo"), "step 'x': compensate"),
    (lambda job: job.step("x" * 201, nothing), "200 characters"),
    (lambda job: job.step("bikesched:x", nothing), "must not start with"),
    (lambda job: job.sleep("x", datetime(2030, 1, 1)), "aware"),
    (lambda job: job.sleep("x", float("nan")), "step 'x': the duration"),
    (lambda job: job.sleep("x"), "a duration or until="),
    (lambda job: job.postpone("soon"), "postpone's duration"),
    (lambda job: job.wait_for_event("x", "e", "k" * 10_000), "500 characters"),
    (lambda job: job.wait_for_event("x", "e", "\0"), "step 'x': key"),
    (lambda job: job.wait_for_any("x", {}), "must not be empty"),
    (lambda job: job.poll("x", nothing, every=2, max_every=1), "max_every"),
    (lambda job: job.publish("x", TypedEvent("e", int), 1, "one"), "step 'x': the payload"),
    (lambda job: job.transaction("x", nothing, using="db", fallback=lambda error: None), "step 'x': using"),
]


async def test_mistakes_fail_the_job_on_its_first_attempt(node):
    async def handler(job):
        await MISTAKES[job.payload][0](job)

    handles = [await start(node, handler, 0)]
    handles += await node.schedule_many("handler", range(1, len(MISTAKES)))
    for handle, (_, message) in zip(handles, MISTAKES, strict=True):
        assert message in (await error_of(handle)).message
        info = await handle.info()
        assert info.attempt == 1
        assert all(step.state == "failed" and step.attempts == 1 for step in info.steps if step.name != "x")


async def test_a_name_recorded_as_another_kind(node):
    async def handler(job):
        if job.attempt == 1:
            await job.step("x", nothing)
            raise OSError
        await job.sleep("x", 0)

    assert "recorded as kind 'step', and is now 'sleep'" in (await error_of(await start(node, handler))).message


async def test_one_step_too_many(node, monkeypatch):
    monkeypatch.setattr("bikesched._run.journal.MAX_STEPS", 3)
    undone = []

    async def handler(job):
        for n in range(9):
            await job.step(f"s{n}", int, n, compensate=undone.append)

    assert "'s3' is one too many" in (await error_of(await start(node, handler))).message
    assert undone == [2, 1, 0]
