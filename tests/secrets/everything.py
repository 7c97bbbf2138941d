"""An application that puts the canary in every kind of value and error."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

from bikesched import FixedRate, Job, JobCancelled, JobFailed, Mailbox, StepFailed, Stream, current_step
from tests.secrets.support import CANARY
from tests.support.nodes import ONCE, QUICK, reaches
from tests.support.waiting import until

INBOX, TOKENS = Mailbox("inbox", str), Stream("tokens", str)
LARGE = CANARY * 100_000


async def decline(*_):
    raise ValueError(f"card {CANARY} was declined")


async def produce() -> str:
    current_step().emit(TOKENS, CANARY)
    return CANARY


def declare(node, changed=False):
    """Returns a list that gets what the failure handler is told."""
    told = []

    @node.handler("child", retry=ONCE)
    async def child(job: Job[str]) -> str:
        if job.payload == "fail":
            await decline()
        if job.payload == "cancel":
            await job.cancel(CANARY)
        return LARGE if job.payload == "large" else CANARY

    @node.handler("parent", retry=QUICK)
    async def parent(job: Job[str]) -> list[str]:
        await job.progress(1, 2, CANARY)
        seen = [job.payload, await job.step("produce", produce)]
        try:
            await job.step("charge", decline)
        except StepFailed as error:
            seen.append(error.error.message)
        for outcome in await job.map("children", child, ["succeed", "fail", "cancel"], return_exceptions=True):
            seen.append(outcome.error.message if isinstance(outcome, JobFailed) else outcome)
        seen = [each.reason if isinstance(each, JobCancelled) else each for each in seen]
        seen.append((await job.call("large", child, "large"))[: len(CANARY)])
        seen.append(await job.wait_for_event("event", "paid", "small"))
        seen.append((await job.wait_for_event("large event", "paid", "large"))[: len(CANARY)])
        seen.append(await job.receive("message", INBOX, "taken"))
        await job.wait_for_event("end", "end", "end")
        return seen

    @node.handler("saga", retry=ONCE)
    async def saga(job: Job[str]) -> None:
        await job.step("reserve", produce, compensate=decline, retry=QUICK)
        await job.step("charge", decline)

    @node.on_failure("saga")
    async def after_saga(job, error):
        told.append(error)

    @node.handler("unstorable")
    async def unstorable(job: Job[str]) -> dict[str, int]:
        return {job.payload: "no number"}

    @node.handler("changing", retry=ONCE)
    async def changing(job: Job[str]) -> None:
        if changed:
            await decline()
        await job.step("produce", produce)
        await job.wait_for_event("go", "go", "go")

    return told


async def fill(make_node, prepare=lambda node: None, **settings):
    """Leaves `parent` waiting for the event "end", and returns the handles and the started node."""
    first = make_node(history=3600, **settings)
    declare(first)
    async with first:
        held = await first.schedule("changing", CANARY)
        await reaches(held, "waiting")
    node = make_node(history=3600, **settings)
    told = declare(node, changed=True)
    prepare(node)
    await node.start()
    names = "parent", "saga", "unstorable"
    jobs = SimpleNamespace(**{name: await node.schedule(name, CANARY) for name in names}, node=node, told=told)
    jobs.held, jobs.cancelled, jobs.stopped = node.job(held.id), *await node.schedule_many("nobody", [CANARY] * 2)
    await jobs.cancelled.cancel(CANARY)
    await node.admin.cancel(id=jobs.stopped.id, reason=CANARY)
    await node.queue("other").pause(reason=CANARY)
    await node.publish("go", "go", CANARY)
    await node.publish("paid", "small", CANARY)
    await node.publish("paid", "large", LARGE)
    await node.send(INBOX, "taken", CANARY)
    await node.send(INBOX, "unread", CANARY, start=node._typed_job("child").with_options(CANARY, delay=3600))
    await node.recurring("report").set(
        "nobody", FixedRate(timedelta(days=1)), CANARY, first_at=datetime(2100, 1, 1, tzinfo=UTC)
    )
    await reaches(jobs.saga, "compensation_failed")
    await reaches(jobs.unstorable, "failed")
    await until(node.admin.held)

    async def parent_is_at_its_end():
        info = await jobs.parent.info()
        return info.state == "waiting" and info.steps[-1].name == "end"

    await until(parent_is_at_its_end)
    return jobs


async def assert_all_is_readable(node, jobs):
    """Reads through `node`, which must be working, and lets the parent end."""
    admin, parent, saga = node.admin, node.job(jobs.parent.id), node.job(jobs.saga.id)
    detail, failed = await admin.job(parent.id), await saga.info()
    failures = {group.name: group.example for group in await admin.failures()}
    history, selection = await admin.history(saga.id), await admin.select("retry", name="unstorable")
    texts = {
        "progress": detail.info.progress.message,
        "job error": failed.error.message,
        "traceback": failed.error.traceback,
        "step error": next(step.error.message for step in failed.steps if step.name == "charge"),
        "attempt": next(each.error.message for each in await admin.attempts(saga.id) if each.error),
        "history": next(each.error.message for each in history if each.error),
        "failure handler": jobs.told[0].message,
        "group": failures["saga"],
        "serialization error": failures["unstorable"],
        "selection": selection.messages[0].message,
        "reason": (await node.job(jobs.cancelled.id).info()).cancel_reason,
        "action": next(each.reason for each in await admin.history(jobs.stopped.id) if each.action),
        "audit": (await admin.audit(kind="jobs")).items[0].reason,
        "pause": (await admin.audit(kind="queue")).items[0].reason,
        "held": (await until(admin.held))[0].divergence,
        "message": (await admin.messages(INBOX, "unread"))[0].payload,
        "stream": (await admin.streams(parent.id, recent=1))[0].recent[0].value,
        "latest": await parent.latest(TOKENS),
    }
    assert [name for name, text in texts.items() if CANARY not in text] == []
    assert (detail.info.progress.done, detail.info.progress.total) == (1, 2)
    await node.publish("end", "end")
    seen = await parent.result(30)
    assert [CANARY in text for text in seen] == [True] * 10
