"""A user's program, for the type checker only."""

from dataclasses import dataclass
from typing import assert_type
from uuid import UUID

from bikesched import Bikesched, BlockingJob, ErrorInfo, Job, JobHandle, JobState, Mailbox, TypedEvent, TypedJob


@dataclass
class Mail:
    to: str


bikesched = Bikesched()
SEND = TypedJob("send", Mail, int)
OPENED = TypedEvent("opened", Mail)
REPLIES = Mailbox("replies", Mail | int)


async def deliver(mail: Mail) -> int:
    return len(mail.to)


@bikesched.handler(SEND)
async def send(job: Job[Mail]) -> int:
    assert_type(job.payload, Mail)
    assert_type(await job.wait_for_event("opened", OPENED, job.id), Mail)
    assert_type(await job.receive("reply", REPLIES, job.id), Mail | int)
    assert_type(await bikesched.send(REPLIES, job.id, job.payload), UUID)
    assert_type(await bikesched.send(REPLIES, job.id, 1, start=SEND.with_options(job.payload)), JobHandle[int])
    assert_type(bikesched.sync.send("replies", job.id, start=SEND.with_options(job.payload)).result(), int)
    assert_type(await bikesched.send(REPLIES, job.id, 1, start=TypedJob("plain")), JobHandle[None])
    return assert_type(await job.step("deliver", deliver, job.payload), int)


@bikesched.handler("count")
async def count(job: Job[list[str]]) -> int:
    return len(job.payload)


@bikesched.handler("tidy")
async def tidy(job: Job[None]) -> None: ...


@bikesched.handler("measure", process=True)
def measure(job: BlockingJob[Mail]) -> int:
    job.progress(job.attempt, job.max_attempts)
    job.sleep("pause", 1)  # type: ignore[attr-defined]
    return len(assert_type(job.payload, Mail).to)


assert_type(measure, TypedJob[Mail, int])


@bikesched.handler(SEND)
def send_blocking(job: BlockingJob[Mail]) -> int:
    return 0


@bikesched.handler(SEND)  # type: ignore[arg-type]
def wrong_blocking_payload(job: BlockingJob[str]) -> int:
    return 0


@bikesched.on_failure(SEND)  # type: ignore[misc]  # a failure handler may take any payload
def report(job: BlockingJob[Mail], error: ErrorInfo) -> None: ...


@bikesched.handler(SEND)  # type: ignore[arg-type]
async def wrong_payload(job: Job[str]) -> int:
    return 0


@bikesched.handler(SEND)  # type: ignore[arg-type]
async def wrong_result(job: Job[Mail]) -> str:
    return ""


async def right(job_id: UUID) -> None:
    handle = await bikesched.schedule(send, Mail("a"), delay=5, idempotency_key=1)
    assert_type(await handle.result(), int)
    assert_type((await handle.info()).state, JobState)
    assert_type(await bikesched.schedule(count, ["a"]), JobHandle[int])
    assert_type(await bikesched.schedule(tidy), JobHandle[None])
    assert_type(await bikesched.schedule_many(SEND, [Mail("a"), SEND.with_options(Mail("b"))]), list[JobHandle[int]])
    assert_type(await bikesched.job(job_id, SEND).result(), int)
    assert_type(await bikesched.publish(OPENED, "key", Mail("a")), UUID)
    print(await bikesched.job(job_id).result(), await (await bikesched.schedule("by-name", 1)).result())


async def wrong() -> None:
    await bikesched.schedule(SEND, "a")  # type: ignore
    await bikesched.schedule(SEND)  # type: ignore
    await bikesched.schedule(count, Mail("a"))  # type: ignore
    await bikesched.schedule(tidy, 1)  # type: ignore
    await bikesched.schedule(SEND, Mail("a"), dealy=5)  # type: ignore
    await bikesched.schedule_many(SEND, ["a"])  # type: ignore
    await bikesched.publish(OPENED, "key", 1)  # type: ignore
    await bikesched.publish(OPENED, "key")  # type: ignore
