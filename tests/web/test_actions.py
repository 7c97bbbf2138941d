"""An action does what its page said, and no more."""

import pytest

from bikesched import PermanentError
from bikesched.web import _job_actions
from tests.admin.filling import fill
from tests.admin.slow_undoing import slow_to_undo
from tests.support.nodes import ONCE, reaches
from tests.support.waiting import until
from tests.web.conftest import text_of


@pytest.fixture
async def saga(node):
    """A cancelled job whose charge was refunded, and the list of its effects."""
    effects = []

    @node.handler("order")
    async def order(job):
        await job.step("check", effects.append, "check")
        await job.step("charge", effects.append, "charge", compensate=lambda _: effects.append("refund"))
        await job.wait_for_event("await-parcel", "shipped", 1)

    handle = await node.schedule("order", reference="order-4711")
    await reaches(handle, "waiting")
    await handle.cancel()
    await reaches(handle, "cancelled")
    return handle, effects


async def test_an_action_on_a_filter_applies_to_what_was_asked_about(node, client):
    await node.schedule_many("mail", range(3))
    await node.schedule("order", reference="order-4711")
    question = await client.get("confirm/cancel?name=mail")
    await node.schedule("mail")
    assert "Cancelled 3 jobs." in (await client.agree(question, reason="spam")).text
    assert "Cancelled 3 jobs." not in (await client.get("jobs")).text
    assert [job.cancel_reason for job in await node.admin.jobs(state="cancelled")] == ["spam"] * 3
    assert "Nothing to do" in (await client.get("confirm/run_now?name=order")).text  # it is due already
    assert "Retried 3 jobs." in (await client.confirm("confirm/retry")).text
    question = await client.get("confirm/delete?search=%20")
    assert "this applies to every job" in question.text and "order-4711" in question.text
    assert "Deleted 5 jobs." in (await client.agree(question)).text


async def test_each_cause_is_retried_by_itself(node, client):
    @node.handler("charge")
    async def charge(job):
        raise PermanentError(f"HTTP {job.payload}")

    for handle in await node.schedule_many("charge", [503, 503, 402]):
        await reaches(handle, "failed")
    both = text_of(await client.get("confirm/retry?name=charge"))
    assert "2 × PermanentError: HTTP 503" in both and "1 × PermanentError: HTTP 402" in both  # noqa: RUF001
    question = await client.follow(await client.get("failures"), "Retry…")
    assert "HTTP 503" in question.text and "HTTP 402" not in question.text
    assert "Retried 2 jobs." in (await client.agree(question)).text


async def test_a_child_that_its_parent_needs_is_not_deleted(node, client):
    @node.handler("child")
    async def child(job):
        pass

    @node.handler("parent")
    async def parent(job):
        await job.call("call", child, None)
        await job.sleep("rest", 3600)

    handle = await node.schedule(parent)
    await reaches(handle, "waiting")
    [info] = await node.admin.jobs(parent=handle.id)
    await reaches(node.job(info.id), "succeeded")
    question = text_of(await client.get(f"confirm/delete?id={info.id}"))
    assert "Nothing to do" in question and "would fail without its child" in question


async def test_a_retry_shows_the_steps_that_will_run_again(saga, client):
    handle, effects = saga
    question = await client.follow(await client.get(f"jobs/{handle.id}"), "Retry…")
    for text in map(text_of, (question, await client.get("confirm/retry?name=order"))):
        assert "charge runs again, under a new key (it was undone)" in text and "order-4711" in text
        assert "check runs" not in text
    refused = text_of(await client.get("confirm/retry?name=order&from_step=chek"))
    assert "1 job that would refuse" in refused and "it has no step" in refused
    assert "it has no step" in text_of(await client.get(f"jobs/{handle.id}/retry?from_step=chek"))
    question = await client.get(f"jobs/{handle.id}/retry?from_step=check")
    assert "check runs again" in text_of(question)
    assert "Retried 1 job." in (await client.agree(question)).text
    await reaches(handle, "waiting")
    assert effects == ["check", "charge", "refund", "check", "charge"]
    assert "charge undo" in text_of(await client.get(f"jobs/{handle.id}"))  # the timeline keeps what happened


async def test_a_retry_is_asked_about_again_if_other_steps_would_run(saga, client):
    handle, effects = saga
    question = await client.get(f"jobs/{handle.id}/retry")
    await handle.retry()
    await reaches(handle, "waiting")
    await handle.cancel(compensate=False)
    await reaches(handle, "cancelled")
    assert "has changed since you looked" in (await client.agree(question)).text
    assert (await handle.info()).state == "cancelled"
    assert effects == ["check", "charge", "refund", "charge"]


async def test_a_failed_step_is_resolved_with_a_result(node, client):
    def charge():
        raise TimeoutError("no answer")

    @node.handler("order", retry=ONCE)
    async def order(job):
        return await job.step("charge", charge, retry=ONCE)

    handle = await node.schedule(order)
    await reaches(handle, "failed")
    form = await client.follow(await client.get(f"jobs/{handle.id}"), "Resolve charge")
    for outcome, result, problem in (("result", "ch_1", "has a mistake"), ("no_effect", "1", "has no result")):
        assert problem in (await client.agree(form, outcome=outcome, result=result)).text
    for _click in range(2):
        answer = text_of(await client.agree(form, outcome="result", result='"ch_1"'))
        assert "Resolved the step" in answer and answer.count("ada resolved it") == 1
    assert await handle.result(20) == "ch_1"


async def test_messages_that_differ_are_not_counted_as_one(db, client):
    await fill(db, "failed", 2)
    assert "2 like KeyError: no order 0 or KeyError: no order 1" in text_of(await client.get("confirm/retry"))


async def test_of_many_jobs_the_oldest_are_offered_and_all_on_request(node, db, client, monkeypatch):
    monkeypatch.setattr(_job_actions, "FIRST_SELECTION", 3)
    await fill(db, "failed", 10)
    question = await client.get("confirm/delete?state=failed")
    assert "more may match" in question.text
    assert "Deleted 3 jobs." in (await client.agree(question)).text
    assert {job.reference for job in await node.admin.jobs()} == {f"order-{n}" for n in range(3, 10)}
    question = await client.follow(await client.get("confirm/retry?state=failed"), "Check all of them")
    assert "more may match" not in question.text
    assert "Retried 7 jobs." in (await client.agree(question)).text


async def test_deleting_a_job_that_could_not_be_undone_is_warned_of(db, client):
    await fill(db, "failed", 2)
    assert "could not be undone" not in (await client.get("confirm/delete")).text
    await db.execute("UPDATE bikesched_jobs SET state = 'compensation_failed' WHERE reference = 'order-0'")
    assert "1 job could not be undone" in text_of(await client.get("confirm/delete"))


async def test_a_delete_that_outlasts_its_undoing_says_so_and_ends(node, db, client, monkeypatch):
    handle, refunded = await slow_to_undo(node, monkeypatch)
    answer = text_of(await client.confirm(f"confirm/delete?id={handle.id}"))
    assert "1 job will be deleted once undone." in answer and "in the meantime" not in answer
    refunded.set()

    async def gone():
        await db.execute("SELECT bikesched_finish_deletions(10)")  # as nodes do twice a minute
        return (await client.get(f"jobs/{handle.id}")).status_code == 404

    await until(gone)
