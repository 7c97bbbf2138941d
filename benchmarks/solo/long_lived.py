"""One job that takes a million messages, and many that wait for one."""

import asyncio
import time

from benchmarks.server import connected
from benchmarks.solo.figures import Figure
from benchmarks.solo.load import Tally, resident_mb, transactions_per_second, until_counted
from benchmarks.trial import call_each
from bikesched import Bikesched, Job, Mailbox

INBOX = Mailbox("inbox", int)
TURNS = 100  # between restarts
BURST = 500  # messages that are sent at once
RESEND_TIMEOUT = 5.0  # a taken message stays for twice `statement_timeout` and ten seconds, in case it is sent again
ROWS = """SELECT (SELECT count(*) FROM bikesched_messages) + (SELECT count(*) FROM bikesched_steps)
               + (SELECT count(*) FROM bikesched_waits) + (SELECT count(*) FROM bikesched_inbox)"""
SIZE = """SELECT sum(pg_total_relation_size(oid))::bigint FROM pg_class
          WHERE relkind = 'r' AND relname ^@ 'bikesched_'"""


async def million_messages(dsn: str, scale: float) -> list[Figure]:
    """The messages are timed in ten parts. The tables level off only after some minutes."""
    node, tally = Bikesched(dsn, statement_timeout=RESEND_TIMEOUT), Tally()
    bursts = max(int(1_000_000 * scale) // BURST // 10, 1)

    @node.handler("chat")
    async def chat(job: Job[int]) -> None:
        for turn in range(TURNS):
            number = await job.receive(f"turn-{turn}", INBOX, "key")
            assert number == job.payload + turn
            if number == tally.count:  # otherwise this is a replay
                tally.add()
        await job.restart(job.payload + TURNS)

    costs, rows, sizes = [], [], []
    async with node, connected(dsn) as database:
        await node.schedule(chat, 0)
        for _ in range(10):
            began = time.monotonic()
            for _ in range(bursts):
                numbers = range(tally.count, tally.count + BURST)
                await asyncio.gather(*(node.send(INBOX, "key", number) for number in numbers))
                await tally.reaches(numbers.stop)
            costs.append((time.monotonic() - began) / bursts / BURST * 1000)
            rows.append(await database.fetchval(ROWS))
            sizes.append(await database.fetchval(SIZE) / 2**20)
    return [
        Figure(f"A message among the first tenth of {tally.count:,}", costs[0], "ms"),
        Figure("Among the last tenth", costs[-1], "ms", at_most=1.2 * costs[0]),
        Figure("Rows, at most in the first half", max(rows[:5]), ""),
        Figure("In the second half", max(rows[5:]), "", at_most=1.5 * max(rows[:5])),
        Figure("All tables and indexes, halfway", sizes[4], "MB"),
        Figure("At the end", sizes[-1], "MB", at_most=1.3 * sizes[4]),
    ]


async def idle_conversations(dsn: str, scale: float) -> list[Figure]:
    """Each has taken one message, and waits for the next. The node is compared with itself before any existed."""
    node, count = Bikesched(dsn), int(100_000 * scale)

    @node.handler("chat")
    async def chat(job: Job[int]) -> None:
        for turn in range(TURNS):
            await job.receive(f"turn-{turn}", INBOX, job.payload, timeout=7 * 86400)

    async def idle() -> tuple[float, float, float]:
        async with node:
            began, used = time.monotonic(), time.process_time()
            transactions = await transactions_per_second(dsn, 20 * min(10 * scale, 1))
            return transactions, 100 * (time.process_time() - used) / (time.monotonic() - began), resident_mb()

    alone = await idle()
    async with node:
        await call_each(lambda n: node.send(INBOX, n, n, start=chat.with_options(n)), range(count), callers=500)
        await until_counted(dsn, "waiting", count, every=0.5)
    transactions, cpu, memory = await idle()
    return [
        Figure("An idle node's transactions", alone[0], "a second"),
        Figure(f"With {count:,} idle conversations", transactions, "a second", at_most=alone[0] + 0.5),
        Figure("Its CPU", alone[1], "%"),
        Figure("With them", cpu, "%", at_most=alone[1] + 0.5),
        Figure("Its memory has grown by, having started them all", memory - alone[2], "MB"),
    ]


MEASUREMENTS = [million_messages, idle_conversations]
