"""Limits across real processes."""

import random
from collections import defaultdict

from tests.limits.fleet import LIMITS, RATE
from tests.limits.support import results
from tests.support.waiting import until


async def start_fleet(spawn, dsn, processes, node_timeout=60):
    fleet = [spawn("tests.limits.fleet", dsn, node_timeout) for _ in range(processes)]
    for process in fleet:
        await process.wait_for_output("ready", 60)
    return fleet


def timelines(fleet):
    """For each job name and group: its starts and ends in order, as (time, word, number)."""
    found = defaultdict(list)
    for process in fleet:
        for line in process.output.splitlines():
            if line.startswith(("start ", "end ")):
                word, name, label, moment = line.split()
                group, number = label.split("/")
                found[name, group].append((float(moment), word, int(number)))
    return {key: sorted(timeline) for key, timeline in found.items()}


async def all_have_heard(fleet, producer, db):
    """Notifications come in order, so a node that has run a later job knows of the earlier ones. Its claims from
    before that must have ended too."""
    pings = [line for process in fleet for line in process.output.splitlines() if line.startswith("ping-")]
    for _ in range(2):
        await results([await producer.schedule(ping, queue="pings") for ping in pings])
    busy = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND state = 'active'"
    await until(lambda: db.fetchval(f"SELECT ({busy}) = 1"))  # only this query


def one_at_a_time(numbers):
    return [(word, number) for number in numbers for word in ("start", "end")]


async def test_eight_nodes_released_together_keep_every_limit(spawn, dsn, db, producer):
    priorities = random.Random(4).sample(range(-50, 50), 20)
    await producer.queue("default").pause()
    fleet = await start_fleet(spawn, dsn, 4)
    handles = [
        await producer.schedule(name, [f"{group}/{n}", 0.005], priority=priority, group=group if group != "-" else None)
        for name in LIMITS
        for group in ("ab" if name.startswith("group") else "-")
        for n, priority in enumerate(priorities)
    ]
    await all_have_heard(fleet, producer, db)
    await producer.queue("default").resume()
    await results(handles)

    seen = {key: [entry[1:] for entry in timeline] for key, timeline in timelines(fleet).items()}
    assert seen["single", "-"] == one_at_a_time(sorted(range(20), key=lambda n: -priorities[n]))
    assert seen["grouped", "a"] == seen["grouped", "b"] == one_at_a_time(range(20))
    # By the database's clock: a busy machine may hold up a process between its claim and its handler.
    rated = await db.fetch(
        "SELECT array_agg(started_at ORDER BY started_at) FROM bikesched_jobs "
        "WHERE name LIKE '%rated' GROUP BY name, group_key"
    )
    assert [len(starts) for [starts] in rated] == [20, 20, 20]
    for [starts] in rated:
        windows = [(last - first).total_seconds() for first, last in zip(starts, starts[RATE.count :], strict=False)]
        assert min(windows) >= RATE.per


async def test_a_killed_holder_frees_its_place(spawn, dsn, producer):
    [holder] = await start_fleet(spawn, dsn, 1, node_timeout=3)
    held = [await producer.schedule(name, ["a/0", 3600], group="a") for name in ("single", "grouped")]
    await holder.wait_for_output("start ", count=2)
    behind = [await producer.schedule(name, ["a/1", 0], group="a") for name in ("single", "grouped")]
    [survivor] = await start_fleet(spawn, dsn, 1)
    assert not timelines([survivor])

    holder.kill()
    await until(lambda: len(timelines([survivor])) == 2)
    assert [[entry[1:] for entry in timeline] for timeline in timelines([survivor]).values()] == [[("start", 0)]] * 2
    for handle in held:
        await handle.cancel()
    await results(behind)
