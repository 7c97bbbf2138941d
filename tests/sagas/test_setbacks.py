"""Errors around the user's steps are reported once, and in the right place."""

import asyncio

from bikesched._model.observations import Observers
from bikesched._run.unwind import run
from tests.steps.helpers import refuse, result_of, start
from tests.support.nodes import reaches
from tests.support.waiting import until


async def test_undoing_that_keeps_failing_shows_in_health_until_it_goes_on(node, provider, monkeypatch):
    async def handler(job):
        await job.step("charge", provider.charge, compensate=provider.refund)
        await refuse()

    async def reasons():
        return [reason for reason in (await node.health()).reasons if "undoing" in reason]

    with monkeypatch.context() as patch:
        patch.setattr(run, "compensate", lambda *_: refuse("broken"))
        handle = await start(node, handler)
        [reason] = await until(reasons)
    assert f"in a row): job {handle.id} (handler): PermanentError: broken" in reason
    await reaches(handle, "failed")
    assert (await reasons(), provider.standing) == ([], set())


def test_an_observer_may_raise_an_exception_that_cannot_be_formatted(caplog):
    class Odd(Exception):
        def __getattribute__(self, name):
            raise RuntimeError(name)

    def observer(record):
        raise Odd

    Observers([observer, (told := []).append]).tell("record")
    assert (told, "Odd" in caplog.text) == (["record"], True)


async def test_asyncio_logs_nothing_when_a_step_is_interrupted_after_its_branch(node, provider, caplog):
    began, cancelled = asyncio.Event(), asyncio.Event()

    async def handler(job):
        async def charge():
            began.set()
            await cancelled.wait()
            return object()  # it cannot be stored, so the attempt itself raises

        task = asyncio.create_task(job.step("charge", charge, compensate=provider.refund))
        await began.wait()
        task.cancel()
        await asyncio.wait([task])
        cancelled.set()

    await result_of(node, handler)
    assert [record.message for record in caplog.records if record.name == "asyncio"] == []
