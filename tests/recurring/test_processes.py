"""Recurrences across real processes."""

from datetime import datetime, timedelta

from tests.recurring.support import nothing_is_due
from tests.support.waiting import until

EVERY = timedelta(minutes=10)


async def test_nodes_with_wrong_clocks_run_each_tick_once_and_follow_missed(spawn, dsn, db, clock):
    nodes = [spawn("tests.recurring.skewed_node", dsn, skew) for skew in (-90, 90)]
    for node in nodes:
        await node.wait_for_output("ready", 60)
    first = await db.fetchval("SELECT max(next_at) FROM bikesched_recurrences")
    assert EVERY - timedelta(seconds=80) < first - await clock.now() <= EVERY

    async def ticks_run():
        await until(lambda: nothing_is_due(db))
        ticks = {"skip": [], "once": [], "all": []}
        for line in "".join(node.output for node in nodes).splitlines():
            if line.startswith("ran "):
                _, name, due_at = line.split()
                ticks[name].append((datetime.fromisoformat(due_at) - first) / EVERY)
        return {name: sorted(numbers) for name, numbers in ticks.items()}

    await clock.jump_to(first - timedelta(seconds=60))
    assert await ticks_run() == {"skip": [], "once": [], "all": []}
    await clock.jump_to(first)
    assert await ticks_run() == {"skip": [0], "once": [0], "all": [0]}

    for node in nodes:
        node.pause()
    await clock.jump_to(first + 3.5 * EVERY)
    for node in nodes:
        node.resume()
    assert await ticks_run() == {"skip": [0], "once": [0, 3], "all": [0, 1, 2, 3]}
    await clock.jump_to(first + 4 * EVERY)
    assert await ticks_run() == {"skip": [0, 4], "once": [0, 3, 4], "all": [0, 1, 2, 3, 4]}
