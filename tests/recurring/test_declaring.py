"""Setting, changing and controlling recurrences."""

import asyncio
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

import pytest

from bikesched import Daily, DatabaseError, FixedRate, Handlers, InvalidArgument, Job, TypedJob, WrongType
from tests.recurring.support import recorder, rested
from tests.support.waiting import until

HOUR = timedelta(hours=1)
HOURLY = FixedRate(HOUR)
LATER = datetime(2050, 1, 1, tzinfo=UTC)


@dataclass
class Report:
    customer: str


async def test_each_occurrence_gets_the_payload_and_options(node):
    node.on_schedule(lambda name: {"request": "long gone"})
    typed, jobs = TypedJob("report", Report), []

    @node.handler(typed)
    async def report(job):
        jobs.append(job)

    recurring = node.recurring(7)
    options = {"queue": "reports", "priority": 3, "reference": "r", "group": "g", "metadata": {"a": 1}}
    await recurring.set(typed, HOURLY, Report("a\0b"), attempts=2, **options)
    await recurring.run_now()
    info = await node.job((await rested(recurring, 1)).last_job_id).info()
    assert {name: getattr(info, name) for name in options} == options
    assert (jobs[0].payload, jobs[0].max_attempts, info.recurrence_id) == (Report("a\0b"), 2, "7")


async def test_info(node):
    await node.recurring("r").set("report", Daily("3:00"), first_at=LATER, limit=3)
    info = await node.recurring("r").info()
    assert (info.name, info.rule, info.state, info.count) == ("report", "daily at 03:00 UTC", "active", 0)
    assert info.upcoming == (LATER, LATER + 3 * HOUR, LATER + 27 * HOUR)


async def test_an_unknown_id(node):
    await node.recurring("b").set("tick", HOURLY)
    missing = node.recurring("a")
    assert await missing.info() is None
    assert not any([await missing.pause(), await missing.resume(), await missing.run_now(), await missing.delete()])


async def test_listing_in_pages(node):
    for name in ("b", "a", "aa", "c"):
        await node.recurring(name).set("other" if name == "b" else "tick", HOURLY)

    async def ids(**filters):
        return [info.id for info in await node.admin.recurring(**filters)]

    assert await ids(limit=2) == ["a", "aa"]
    assert await ids(after="a") == ["aa", "b", "c"]
    assert await ids(name="other") == ["b"]


async def test_setting_again(node):
    jobs, recurring = recorder(node), node.recurring("r")
    await recurring.set("tick", HOURLY, "old")
    await recurring.pause()
    before = await recurring.info()
    await recurring.set("tick", FixedRate(3600), "old")
    assert await recurring.info() == before
    await recurring.set("tick", HOURLY, "new")
    changed = await recurring.info()
    assert changed.changed_at > before.changed_at and replace(changed, changed_at=before.changed_at) == before

    await recurring.set("tick", FixedRate(0.01), "new", limit=1)
    assert (await recurring.info()).state == "paused"
    await recurring.resume()
    await rested(recurring, 1)
    await recurring.set("tick", FixedRate(0.01), "new", limit=1)
    assert (await recurring.info()).state == "finished"
    await recurring.set("tick", FixedRate(0.01), "newer", limit=2)
    assert (await rested(recurring, 2)).state == "finished"
    assert [job.payload for job in jobs] == ["new", "newer"]


@pytest.mark.parametrize(
    ("ticks", "change", "left"),
    [
        (2, {"payload": "new price"}, 1),
        (2, {"recurrence": FixedRate(2 * HOUR)}, 1),
        (2, {"first_at": None}, 1),
        (2, {"limit": 4}, 2),
        (2, {"limit": 1}, 0),
        (2, {"first_at": LATER}, 3),
        (3, {"priority": 1}, 0),
        (3, {"recurrence": FixedRate(2 * HOUR)}, 3),
    ],
)
async def test_ticks_count_against_the_limit_through_a_change_unless_a_series_begins(node, clock, ticks, change, left):
    recorder(node)
    recurring, first = node.recurring("r"), await clock.now() - (ticks - 0.5) * HOUR
    declared = {"recurrence": HOURLY, "first_at": first, "missed": "all", "limit": 3}
    await recurring.set("tick", **declared)
    await rested(recurring, ticks)
    await recurring.set("tick", **declared | change)
    info = await recurring.info()
    assert (len(info.upcoming), info.state) == (left, "active" if left else "finished")


async def test_a_new_rule_does_not_go_back_to_a_first_at_that_has_run(node, clock):
    recorder(node)
    recurring, first = node.recurring("r"), await clock.now() - 2.5 * HOUR
    await recurring.set("tick", HOURLY, first_at=first, missed="all")
    await rested(recurring, 3)
    await recurring.set("tick", FixedRate(2 * HOUR), first_at=first, missed="all")
    info = await rested(recurring, 3)
    assert info.next_at > await clock.now()


async def test_pause_run_now_and_resume(node, clock):
    recorder(node)
    recurring, witness = node.recurring("r"), node.recurring("witness")
    await recurring.set("tick", HOURLY, limit=1)
    await witness.set("tick", HOURLY)
    assert await recurring.pause()
    before = await recurring.info()
    await clock.advance(hours=2)
    await rested(witness, 1)
    assert await recurring.info() == before
    assert await recurring.run_now()
    info = await rested(recurring, 1)
    assert (info.state, info.next_at) == ("paused", before.next_at)
    assert await recurring.resume()
    assert (await rested(recurring, 2)).state == "finished"


async def test_deleting_and_setting_again_waits_for_the_live_occurrence(node, db, clock):
    started, release = [], asyncio.Event()

    @node.handler("slow")
    async def slow(job):
        started.append(job.occurrence.number)
        await release.wait()

    recorder(node)
    recurring, witness = node.recurring("r"), node.recurring("witness")
    await recurring.set("slow", HOURLY, first_at=await clock.now())
    await until(lambda: started)
    assert await recurring.delete()
    assert await recurring.info() is None
    await recurring.set("slow", HOURLY, first_at=await clock.now())
    await witness.set("tick", HOURLY, first_at=await clock.now())
    await rested(witness, 1)
    assert (await recurring.info()).count == 0
    release.set()
    await rested(recurring, 1)
    assert started == [1, 1]
    await recurring.delete()
    assert await db.fetchval("SELECT array_agg(id) FROM bikesched_recurrences") == ["witness"]


async def test_setting_in_the_callers_transaction(node, db):
    recorder(node)
    recurring = node.recurring("r")
    await db.execute("SET TimeZone = 'Asia/Kolkata'; SET DateStyle = 'German'; BEGIN")
    await recurring.set("tick", FixedRate(0.01), limit=1, connection=db)
    await db.execute("ROLLBACK")
    assert await recurring.info() is None
    async with db.transaction():
        await recurring.set("tick", FixedRate(0.01), limit=1, connection=db)
    await rested(recurring, 1)


async def test_an_open_transaction_holds_up_only_its_own_recurrence(make_node, db):
    node, impatient, release = make_node(), make_node(work=False, statement_timeout=1), asyncio.Event()
    started = asyncio.Event()

    @node.handler("slow")
    async def slow(job):
        started.set()
        await release.wait()

    recorder(node)
    await node.start()
    await impatient.start()
    held, other = node.recurring("held"), node.recurring("other")
    await held.set("slow", FixedRate(0.01))
    await started.wait()
    async with db.transaction():
        await held.set("slow", FixedRate(0.01), limit=1, connection=db)
        release.set()
        waiting = asyncio.create_task(node.recurring("held").set("slow", FixedRate(0.01), limit=1))
        await other.set("tick", FixedRate(0.01), limit=3)
        await rested(other, 3)
        assert not waiting.done()
        with pytest.raises(DatabaseError, match="recurrence is held by another transaction"):
            await impatient.recurring("held").pause()
    await waiting
    await rested(held, 2)


async def test_one_on_a_handler_lies_dormant_while_no_node_declares_it(make_node, clock):
    old, plain, new = make_node(), make_node(), make_node()
    recorder(old, recurrence=HOURLY)
    recorder(plain)
    recorder(new, recurrence=HOURLY)
    await old.start()
    await plain.start()
    recurring, witness = plain.recurring("tick"), plain.recurring("witness")
    before = await recurring.info()
    assert (before.state, before.declared) == ("active", True)
    await old.stop()
    await witness.set("tick", HOURLY)
    await clock.advance(hours=1)
    await rested(witness, 1)
    info = await recurring.info()
    assert (info.state, info.count, info.next_at) == ("dormant", 0, before.next_at)
    await new.start()
    info = await rested(recurring, 1)
    assert (info.state, info.last_due_at) == ("active", before.next_at)


async def test_a_restart_keeps_the_pause_and_takes_a_new_rule(make_node):
    async def after_restart(rule):
        node = make_node()
        recorder(node, recurrence=rule)
        async with node:
            info = await node.recurring("tick").info()
            await node.recurring("tick").pause()
            return info

    first, same, changed = [await after_restart(rule) for rule in (HOURLY, HOURLY, FixedRate(9 * HOUR))]
    assert (same.next_at, same.state) == (first.next_at, "paused")
    assert changed.next_at > first.next_at + 7 * HOUR


async def test_a_handler_that_takes_a_payload_must_be_given_one(node):
    payloads = []

    async def report(job: Job[Report]) -> None:
        payloads.append(job.payload)

    with pytest.raises(InvalidArgument, match="pass payload="):
        node.handler("report", recurrence=HOURLY)(report)
    node.handler("report", recurrence=FixedRate(0.01), payload=Report("all"), limit=1)(report)
    assert await until(lambda: payloads) == [Report("all")]


def test_recurrence_options_need_a_recurrence():
    with pytest.raises(InvalidArgument, match=r"missed .* together with recurrence"):
        Handlers().handler("tick", missed="all")


async def test_bad_arguments_are_named_and_store_nothing(node):
    for argument, value in [
        ("recurrence", "0 3 * * *"),
        ("missed", "never"),
        ("first_at", datetime(2050, 1, 1)),
        ("until", LATER - HOUR),
        ("limit", 0),
        ("delay", 5),
        ("queue", ""),
        ("payload", object()),
    ]:
        with pytest.raises((InvalidArgument, WrongType), match=argument):
            await node.recurring("r").set("tick", **{"recurrence": HOURLY, "first_at": LATER, argument: value})
    assert await node.recurring("r").info() is None
