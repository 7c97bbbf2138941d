"""One job of each kind that costs the database something of its own, and a node that handles them all."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.server import connected
from benchmarks.solo.limits import ROOMY
from benchmarks.solo.load import PLAIN, until_counted
from benchmarks.systems.bikesched import EVENT, Payload, payload
from benchmarks.trial import call_each
from bikesched import Bikesched, Job, Mailbox, TypedJob

STEPS, WAIT, PARENT, GROUPED, FAIR, RECEIVE, LIMITED, KEYED = (
    TypedJob(name, Payload) for name in ("steps", "wait", "parent", "grouped", "fair", "receive", "limited", "keyed")
)
MAILBOX = Mailbox("mailbox", Payload)
CHILDREN = 50  # of each parent
GROUP_SIZE = 10
CALLERS = 64
COUNT_EVERY = 0.3  # seconds, so that counting is a small part of what is measured


async def _nothing() -> None:
    pass


async def _plain(job: Job[Payload]) -> None:
    pass


def node_for_all_kinds(dsn: str) -> Bikesched:
    node = Bikesched(dsn)
    node.handler(PLAIN)(_plain)
    node.handler(GROUPED, group_concurrency=1)(_plain)
    node.handler(FAIR, fair=True)(_plain)

    @node.handler(STEPS)
    async def steps(job: Job[Payload]) -> None:
        for name in "abcde":
            await job.step(name, _nothing)

    @node.handler(WAIT)
    async def wait(job: Job[Payload]) -> None:
        await job.wait_for_event("wait", EVENT, job.payload.number)

    @node.handler(PARENT)
    async def parent(job: Job[Payload]) -> None:
        await job.map("children", PLAIN, [payload(number) for number in range(CHILDREN)])

    @node.handler(RECEIVE)
    async def receive(job: Job[Payload]) -> None:
        await job.receive("receive", MAILBOX, job.payload.number)

    @node.handler(LIMITED)
    async def limited(job: Job[Payload]) -> None:
        await job.step("step", _nothing, limits=ROOMY)

    @node.handler(KEYED)
    async def keyed(job: Job[Payload]) -> None:
        await job.step("step", _nothing, limits=ROOMY.of(job.payload.number % 1000))

    return node


Call = Callable[[Bikesched, int], Awaitable[object]]


@dataclass(frozen=True)
class Kind:
    """`schedule` is called for each job, by many callers. Once all jobs wait, `resume` is called for each."""

    title: str
    schedule: Call
    resume: Call | None = None
    jobs_per_call: int = 1

    async def run(self, dsn: str, jobs: int) -> int:
        """Take about so many jobs from their scheduling to their success, on the running nodes. Returns how many."""
        numbers = range(max(jobs // self.jobs_per_call, 1))
        async with Bikesched(dsn, work=False) as producer:
            await call_each(lambda number: self.schedule(producer, number), numbers, callers=CALLERS)
            if resume := self.resume:
                await until_counted(dsn, "waiting", len(numbers), every=COUNT_EVERY)
                await call_each(lambda number: resume(producer, number), numbers, callers=CALLERS)
        await until_counted(dsn, "succeeded", jobs := len(numbers) * self.jobs_per_call, every=COUNT_EVERY)
        return jobs


def _scheduling(job: TypedJob[Payload, Any], options: Callable[[int], dict[str, Any]] = lambda number: {}) -> Call:
    return lambda node, number: node.schedule(job, payload(number), **options(number))


def _in_groups(number: int) -> dict[str, Any]:
    return {"group": number // GROUP_SIZE}


KINDS = [
    Kind("Plain", _scheduling(PLAIN)),
    Kind("Five steps", _scheduling(STEPS)),
    Kind("One wait", _scheduling(WAIT), lambda node, number: node.publish(EVENT, number, payload(number))),
    Kind("Child", _scheduling(PARENT), jobs_per_call=CHILDREN + 1),
    Kind("Grouped", _scheduling(GROUPED, _in_groups)),
    Kind("Fair", _scheduling(FAIR, _in_groups)),
    Kind("Unique", _scheduling(PLAIN, lambda number: {"unique_key": number})),
    Kind("Message", _scheduling(RECEIVE), lambda node, number: node.send(MAILBOX, number, payload(number))),
    Kind("Limited step", _scheduling(LIMITED)),
    Kind("Step with a keyed limit", _scheduling(KEYED)),
]


async def forget_jobs(dsn: str) -> None:
    """Empty the tables that a kind has filled, so that the next one is counted from zero."""
    tables = ("jobs", "steps", "events", "messages", "mailbox_holders", "mailbox_cursors", "turns")
    async with connected(dsn) as database:
        for table in tables:  # one at a time, so that it cannot deadlock with a running node
            await database.execute(f"TRUNCATE bikesched_{table}")
