"""What a `Limit` costs when it has room, how fully it is used when it has none, and what its waiters and keys cost."""

import asyncio
import statistics
import time
from collections.abc import Callable

from benchmarks.server import connected
from benchmarks.solo.figures import Figure
from benchmarks.solo.load import TIMEOUT, Tally, settled, transactions_per_second, until_counted, work_off_rate
from bikesched import Bikesched, Job, Limit, Rate

ROUNDS = 3
STEPS = 5
ROOMY = Limit("roomy", rate=Rate(100_000_000, per=60), concurrency=10_000)
BUDGET, WINDOW = 50_000, 5
TIGHT = Limit("tight", rate=Rate(BUDGET, per=WINDOW))
CLOSED = Limit("closed", rate=Rate(1, per=86_400))
KEYED = Limit("keyed", rate=Rate(10, per=1), concurrency=1)
COMMITS = "SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint"  # only transactions that write have an id
ROWS_OF_KEYS = "SELECT (SELECT count(*) FROM bikesched_budgets) + (SELECT count(*) FROM bikesched_starts)"


async def _nothing() -> None:
    pass


def _node(dsn: str, limits: Callable[[int], Limit | None], steps: int, tally: Tally) -> Bikesched:
    node = Bikesched(dsn)

    @node.handler("steps")
    async def run_steps(job: Job[int]) -> None:
        for number in range(steps):
            await job.step(f"step-{number}", _nothing, limits=limits(job.payload))
        tally.add()

    return node


async def _store(dsn: str, name: str, jobs: int) -> None:
    async with Bikesched(dsn, work=False) as producer:
        for start in range(0, jobs, 5000):
            await producer.schedule_many(name, range(start, min(start + 5000, jobs)))
    await settled(dsn)


async def _work_off(dsn: str, jobs: int, limits: Callable[[int], Limit | None], steps: int) -> tuple[float, float]:
    """Steps a second, and commits for each thousand steps."""
    await _store(dsn, "steps", jobs)
    tally = Tally()
    async with connected(dsn) as database:
        before = await database.fetchval(COMMITS)
        async with _node(dsn, limits, steps, tally):
            began = time.monotonic()
            await tally.reaches(jobs)
        commits = await database.fetchval(COMMITS) - before
    return jobs * steps / (tally.last_at - began), commits / (jobs * steps) * 1000


async def limit_with_room(dsn: str, scale: float) -> list[Figure]:
    jobs = int(20_000 * scale)
    rounds = [
        [await _work_off(dsn, jobs, of, STEPS) for of in (lambda _: None, lambda _: ROOMY)] for _ in range(ROUNDS)
    ]
    (rate, commits), (limited_rate, limited_commits) = (
        map(statistics.median, zip(*results, strict=True)) for results in zip(*rounds, strict=True)
    )
    return [
        Figure("Steps with no limit", rate, "/s"),
        Figure("With a rate and a concurrency that have room", limited_rate / rate * 100, "% of that", at_least=70),
        Figure("Commits for 1,000 steps with no limit", commits, ""),
        Figure("Commits that the limit adds for each step", max(limited_commits - commits, 0) / 1000, "", at_most=0.01),
    ]


async def limit_overloaded(dsn: str, scale: float) -> list[Figure]:
    windows, node = max(int(8 * scale), 3), Bikesched(dsn)
    calls: list[tuple[float, int]] = []

    async def call(cost: int) -> None:
        calls.append((time.monotonic(), cost))

    @node.handler("costly")
    async def costly(job: Job[int]) -> None:
        await job.step("call", call, cost := 50 + job.payload * 37 % 101, limits={TIGHT: cost})

    await _store(dsn, "costly", BUDGET // 50 * (windows + 2))  # twice what the budget lets through
    async with node, asyncio.timeout(TIMEOUT):
        while sum(cost for _, cost in calls) < BUDGET * (windows + 1):
            await asyncio.sleep(0.5)
    # From the call that fills one window to the call that fills a later one, so that no window is counted in part.
    spent, filled_at = 0, []
    for at, cost in calls:
        spent += cost
        if spent > BUDGET * (len(filled_at) + 0.5):
            filled_at.append((at, spent))
    (first_at, first), (last_at, last) = filled_at[1], filled_at[-1]
    used = (last - first) / (last_at - first_at) * WINDOW / BUDGET
    fullest = max(sum(cost for at, cost in calls if start <= at < start + WINDOW) for start, _ in calls)
    return [
        Figure("Of a budget, used under overload", used * 100, "%", at_least=95),
        Figure("Its fullest window", fullest / BUDGET * 100, "%", at_most=100),
    ]


async def limit_waiters(dsn: str, scale: float) -> list[Figure]:
    waiters, jobs = int(100_000 * scale), int(30_000 * scale)
    usual = statistics.median([await work_off_rate(dsn, jobs) for _ in range(ROUNDS)])
    async with _node(dsn, lambda _: CLOSED, 1, Tally()):
        idle = await transactions_per_second(dsn, 20 * scale)
        await _store(dsn, "steps", waiters + 1)
        await until_counted(dsn, "waiting", waiters, every=0.5)
        beside = await transactions_per_second(dsn, 20 * scale)
        began = time.process_time()
        await asyncio.sleep(10 * scale)
        busy = (time.process_time() - began) / (10 * scale)
    rate = statistics.median([await work_off_rate(dsn, jobs) for _ in range(ROUNDS)])
    return [
        Figure(f"Transactions that {waiters:,} waiting steps add to an idle node", beside - idle, "/s", at_most=0.2),
        Figure("That node's use of a core", busy * 100, "%", at_most=1),
        Figure("Work off beside them", rate / usual * 100, "% of the usual", at_least=80),
    ]


async def limit_keys(dsn: str, scale: float) -> list[Figure]:
    keys = int(100_000 * scale)
    rate, _ = await _work_off(dsn, keys, KEYED.of, 1)
    began = time.monotonic()
    async with Bikesched(dsn), connected(dsn) as database:
        while (rows := await database.fetchval(ROWS_OF_KEYS)) and time.monotonic() < began + TIMEOUT:
            await asyncio.sleep(0.5)
    return [
        Figure(f"Steps that each have a key of their own, {keys:,} in all", rate, "/s"),
        Figure("Rows that the keys leave behind", rows, "", at_most=0),
        Figure("Until they are gone", time.monotonic() - began, "s"),
    ]


MEASUREMENTS = [limit_with_room, limit_overloaded, limit_waiters, limit_keys]
