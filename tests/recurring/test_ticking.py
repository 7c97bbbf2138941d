"""When occurrences run."""

import asyncio
import json
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from bikesched import Cron, Daily, FixedDelay, FixedRate, JobScheduled, PermanentError, Recurrence
from bikesched._store.session import Session
from tests.recurring.support import nothing_is_due, recorder, rested
from tests.support.nodes import reaches
from tests.support.waiting import until

HOUR = timedelta(hours=1)
BERLIN = ZoneInfo("Europe/Berlin")


@dataclass
class OnDates(Recurrence):
    dates: list[datetime]

    def next_after(self, moment):
        return min((date for date in self.dates if date > moment), default=None)


@dataclass
class BreaksAt(Recurrence):
    year: int

    def next_after(self, moment):
        if moment.year >= self.year:
            raise LookupError("no calendar for that year")
        return datetime(self.year, 1, 1, tzinfo=UTC)


async def test_occurrences_are_numbered_evenly_spaced_and_never_early(make_node):
    node, observed = make_node(), []
    node.observe(observed.append)
    jobs = recorder(node, recurrence=FixedRate(0.05), missed="all", limit=4)
    await node.start()
    info = await rested(node.recurring("tick"), 4)
    due = [jobs[0].occurrence.due_at + n * timedelta(seconds=0.05) for n in range(4)]
    assert [(job.occurrence.number, job.occurrence.due_at, job.occurrence.previous_due_at) for job in jobs] == list(
        zip([1, 2, 3, 4], due, [None, *due], strict=False)
    )
    assert all(job.created_at >= job.occurrence.due_at for job in jobs)
    assert (info.state, info.next_at, info.last_job_id) == ("finished", None, jobs[-1].id)
    assert (await node.job(jobs[0].id).info()).recurrence_id == "tick"
    assert sum(isinstance(record, JobScheduled) for record in observed) == 4


async def test_other_jobs_have_no_occurrence(node):
    jobs = recorder(node)
    await (await node.schedule("tick")).result(20)
    assert jobs[0].occurrence is None


@pytest.mark.parametrize(("missed", "hours"), [("skip", []), ("once", [3]), ("all", [0, 1, 2, 3])])
async def test_missed_ticks(node, db, clock, missed, hours):
    jobs, recurring = recorder(node), node.recurring("hourly")
    await recurring.set("tick", FixedRate(HOUR), missed=missed)
    first = (await recurring.info()).next_at
    await clock.jump_to(first + 3.5 * HOUR)
    await until(lambda: nothing_is_due(db))
    assert [job.occurrence.due_at for job in jobs] == [first + n * HOUR for n in hours]
    assert (await recurring.info()).next_at == first + 4 * HOUR


async def test_a_waiting_occurrence_holds_back_the_next(node, clock):
    @node.handler("slow")
    async def slow(job):
        await job.wait_for_event("go", "go", job.occurrence.number)

    recurring, witness = node.recurring("slow"), node.recurring("witness")
    recorder(node)
    await recurring.set("slow", FixedRate(HOUR), first_at=await clock.now())
    await witness.set("tick", FixedRate(HOUR))

    async def live():
        return (await recurring.info()).job_id

    await reaches(node.job(await until(live)), "waiting")
    await clock.advance(hours=5)
    await rested(witness, 1)
    assert (await recurring.info()).count == 1
    await node.publish("go", 1)
    await node.publish("go", 2)
    await rested(recurring, 2)


async def test_no_ending_stops_the_next(node, db):
    @node.handler("fragile", recurrence=FixedRate(0.01), limit=5)
    async def fragile(job):
        match job.occurrence.number:
            case 1:
                raise PermanentError("broken")
            case 2:
                await job.cancel()
            case 3:
                await db.execute("DELETE FROM bikesched_jobs WHERE id = $1", job.id)
            case 4:
                await node.job(job.id).cancel()

    info = await rested(node.recurring("fragile"), 5)
    assert (await node.job(info.last_job_id).info()).state == "succeeded"


async def test_fixed_delay_counts_from_the_end(node, clock):
    @node.handler("slow")
    async def slow(job):
        await clock.advance(minutes=20)

    recurring = node.recurring("slow")
    await recurring.set("slow", FixedDelay(HOUR), first_at=await clock.now())
    info = await rested(recurring, 1)
    assert info.upcoming == ((await node.job(info.last_job_id).info()).ended_at + HOUR,)


async def test_a_tick_at_until_is_the_last(node, clock):
    recorder(node)
    recurring, first = node.recurring("ends"), await clock.now() - 5 * HOUR
    await recurring.set("tick", FixedRate(HOUR), missed="all", first_at=first, until=first + 2 * HOUR)
    info = await rested(recurring, 3)
    assert (info.state, info.last_due_at) == ("finished", first + 2 * HOUR)


@pytest.mark.parametrize(
    ("day", "times"), [((2031, 3, 29), ["02:30", "03:00", "02:30"]), ((2031, 10, 25), ["02:30", "02:30", "02:30"])]
)
@pytest.mark.parametrize("rule", [Daily("2:30", tz="Europe/Berlin"), Cron("30 2 * * *", tz="Europe/Berlin")])
async def test_each_day_of_a_clock_change_has_one_occurrence(node, db, clock, rule, day, times):
    jobs, start = recorder(node), datetime(*day, tzinfo=BERLIN)
    await clock.jump_to(start)
    await node.recurring("nightly").set("tick", rule, missed="all")
    await clock.advance(days=2, hours=12)
    await until(lambda: nothing_is_due(db))
    assert [f"{job.occurrence.due_at.astimezone(BERLIN):%H:%M}" for job in jobs] == times


async def test_a_rule_of_ones_own(node, clock):
    jobs, dates = recorder(node), [datetime(2040, month, 1, tzinfo=UTC) for month in (1, 7)]
    await node.recurring("own").set("tick", OnDates(dates), missed="all")
    await clock.jump_to(dates[-1])
    assert (await rested(node.recurring("own"), 2)).state == "finished"
    assert [job.occurrence.due_at for job in jobs] == dates


async def test_a_rule_that_raises_at_once_is_refused(node):
    with pytest.raises(LookupError, match="no calendar"):
        await node.recurring("own").set("tick", BreaksAt(2000))
    assert await node.recurring("own").info() is None


async def test_rules_that_cannot_be_read_affect_only_themselves(node, db, clock, caplog):
    recorder(node)
    for name in ("good", "zone", "garbage"):
        await node.recurring(name).set("tick", Daily("03:00", tz="Europe/Berlin"))
    await node.recurring("raises").set("tick", BreaksAt(2040))
    await db.execute("UPDATE bikesched_recurrences SET rule = replace(rule, 'Berlin', 'Atlantis') WHERE id = 'zone'")
    await db.execute("UPDATE bikesched_recurrences SET rule = '{' WHERE id = 'garbage'")
    await clock.jump_to(datetime(2040, 6, 1, tzinfo=UTC))
    await rested(node.recurring("good"), 1)
    await clock.advance(days=1)
    await rested(node.recurring("good"), 2)
    for name, cause in {"zone": "Atlantis", "garbage": "cannot be read", "raises": "no calendar"}.items():
        info = await node.recurring(name).info()
        assert info.count == 0
        assert cause in info.error
        assert caplog.text.count(f"recurrence {name!r}") == 1

    await node.recurring("zone").set("tick", Daily("03:00", tz="Europe/Berlin"))
    await clock.advance(days=1)
    assert (await rested(node.recurring("zone"), 1)).error is None


async def test_an_occurrence_is_not_retried_beside_a_live_one(node, clock):
    runs, release = [], asyncio.Event()

    @node.handler("flaky")
    async def flaky(job):
        runs.append(job)
        if len(runs) == 1:
            raise PermanentError("broken")
        await release.wait()
        release.clear()

    recurring = node.recurring("flaky")
    await recurring.set("flaky", FixedRate(HOUR), first_at=await clock.now())
    failed = node.job((await rested(recurring, 1)).last_job_id)
    await recurring.run_now()
    await until(lambda: len(runs) == 2)
    assert not await failed.retry()
    release.set()
    await rested(recurring, 2)
    assert await failed.retry()
    assert (await recurring.info()).job_id == failed.id
    release.set()
    await rested(recurring, 2)


async def test_retries_that_wait_for_an_open_transaction_hold_up_nobody(node, db, clock):
    @node.handler("broken")
    async def broken(job):
        raise PermanentError("broken")

    recurring = node.recurring("broken")
    await recurring.set("broken", FixedRate(HOUR), first_at=await clock.now())
    failed = node.job((await rested(recurring, 1)).last_job_id)
    async with db.transaction():
        await recurring.set("broken", FixedRate(2 * HOUR), connection=db)
        retries = [asyncio.create_task(failed.retry()) for _ in range(5)]  # more than the node has connections
        async with asyncio.timeout(10):
            for _ in range(20):
                await node.schedule("other")
    assert any(await asyncio.gather(*retries))


async def test_many_that_fall_due_together_each_run_once(make_node, clock):
    nodes = [make_node(), make_node()]
    first, second = (recorder(node) for node in nodes)
    await asyncio.gather(*(node.start() for node in nodes))
    await asyncio.gather(*(nodes[0].recurring(n).set("tick", FixedRate(HOUR), n) for n in range(2500)))
    await clock.advance(hours=1)
    await until(lambda: len(first) + len(second) >= 2500, 60)
    assert sorted(job.payload for job in first + second) == list(range(2500))


async def test_those_that_are_not_due_cost_a_look_nothing(node, db):
    async def pages_read():
        look = "SELECT *, bikesched_next_tick('{}', '{}') FROM bikesched_due_recurrences('{}', '{}')"
        [explained] = json.loads(await db.fetchval(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {look}"))
        return explained["Plan"]["Shared Hit Blocks"] + explained["Plan"]["Shared Read Blocks"]

    await pages_read()  # the plans are made while the table is empty
    await db.execute(
        "INSERT INTO bikesched_recurrences (id, rule, description, missed, name, payload, next_at) "
        "SELECT n, '', '', 'once', 'tick', 'null', now() + interval '1 day' FROM generate_series(1, 20000) n"
    )
    assert min([await pages_read(), await pages_read()]) < 30


async def test_a_tick_whose_answer_is_lost_counts_once(make_node, proxy, clock):
    producer, node = make_node(work=False), make_node(proxy.dsn)
    jobs = recorder(node)
    await producer.start()
    await node.start()
    await producer.recurring("needle").set("tick", FixedRate(HOUR))
    proxy.drop_next_answer(containing=b"needle")
    await clock.advance(hours=1)
    await rested(producer.recurring("needle"), 1)
    assert (len(jobs), proxy.answers_dropped) == (1, 1)


async def test_a_run_now_whose_answer_is_lost_counts_once(make_node, node, proxy, monkeypatch):
    jobs, producer, call = recorder(node), make_node(proxy.dsn, work=False), Session.call
    await node.recurring("needle").set("tick", FixedRate(HOUR))
    await producer.start()

    async def resend_after_the_run(session, *arguments):
        if session.resent:
            await rested(node.recurring("needle"), 1)
        return await call(session, *arguments)

    monkeypatch.setattr(Session, "call", resend_after_the_run)
    proxy.drop_next_answer(containing=b"needle")
    assert await producer.recurring("needle").run_now()
    await node.recurring("witness").set("tick", FixedRate(HOUR), first_at=datetime.now(UTC))
    await rested(node.recurring("witness"), 1)
    await rested(node.recurring("needle"), 1)
    assert (len(jobs), proxy.answers_dropped) == (2, 1)
