"""What is wrong now, and who did what to queues and recurrences."""

import asyncio
from datetime import timedelta

from bikesched import Cron, PermanentError, Retry
from tests.admin.filling import fill
from tests.support.nodes import reaches
from tests.support.waiting import until


async def test_names_are_ranked_by_failures_with_their_run_times(make_node):
    node = make_node(node_timeout=4)

    def down():
        raise OSError("down")

    @node.handler("fine")
    async def fine(job):
        await asyncio.sleep(job.payload)

    @node.handler("pay")
    async def pay(job):
        await job.step("charge", down, retry=Retry(delay=3600))

    await node.start()
    await node.schedule_many("fine", [0] * 8 + [0.5] * 2)
    await node.schedule_many("pay", range(6))

    async def reported():
        found = await node.admin.statistics()
        return [(s.name, s.succeeded, s.failed_steps) for s in found] == [("pay", 0, 6), ("fine", 10, 0)] and found

    paying, healthy = await until(reported)
    assert (paying.failing, paying.failed, paying.failure_trend) == (True, 0, (0,) * 11 + (6,))
    assert not healthy.failing
    assert healthy.median_run_time < 0.4 < healthy.p95_run_time
    assert [s.name for s in await node.admin.statistics("fine")] == ["fine"]
    assert [s.name for s in (await node.admin.attention()).failing] == ["pay"]
    for name, failures in [(None, 6), ("pay", 6), ("fine", 0)]:
        assert (await node.admin.activity(period=1440, name=name))[-1].failed_steps == failures


async def test_attention_names_failed_jobs_a_backlog_and_the_lack_of_nodes(make_node, db):
    async with make_node(work=False) as node:
        await fill(db, "failed", 300)
        late = await node.schedule("mail")
        await db.execute("""UPDATE bikesched_jobs SET created_at = now() - interval '40m',
                            run_at = now() - interval '40m' WHERE name = 'mail'""")
        attention = await node.admin.attention()
        assert (attention.no_live_node, attention.behind) == (True, ())
        assert [(s.name, s.failed) for s in attention.failing] == [("job-0", 300)]
        assert 2400 <= (await node.admin.activity())[-1].queue_delay < 2500
        [wait] = (await node.admin.job(late.id)).waits
        assert (wait.kind, await node.admin.now() - wait.since > timedelta(minutes=40)) == ("slot", True)

        await db.execute("""INSERT INTO bikesched_nodes
                            VALUES (gen_random_uuid(), 'slow', 1, 1, 1, NULL, '{mail}', now(), now(), 'infinity')""")
        await fill(db, "succeeded", 1)
        await db.execute("UPDATE bikesched_jobs SET created_at = now() WHERE state = 'succeeded'")
        attention = await node.admin.attention()
        assert (attention.no_live_node, attention.failing) == (False, ())
        assert [(part.name, part.due) for part in attention.behind] == [("mail", 1)]


async def test_a_dead_node_keeps_the_jobs_that_it_was_running(make_node, db):
    async with make_node(work=False) as client:
        handle = await client.schedule("mail")
    await db.execute("""
        INSERT INTO bikesched_nodes VALUES (gen_random_uuid(), 'gone', 1, 1, 1, NULL, '{mail}', now(), now(), now());
        UPDATE bikesched_jobs SET state = 'running', lane = NULL, run = 1, node_id = (SELECT id FROM bikesched_nodes)
    """)
    async with make_node(node_timeout=2) as node:
        await reaches(node.job(handle.id), "scheduled")
        assert [job.id for job in await node.admin.jobs(node="gone")] == [handle.id]


async def test_a_pause_keeps_its_actor_and_a_repeated_token_does_nothing(node):
    queue, end = node.queue("mail"), await node.admin.now() + timedelta(days=3)
    await queue.pause(end, actor="ada", reason="provider is down", token="one")
    [info] = await node.admin.queues()
    assert (info.paused_by, info.paused_until) == ("ada", end)
    await queue.resume(actor="bob")
    await queue.pause(end, actor="ada", token="one")
    assert not (await node.admin.attention()).paused_queues
    resumed, paused = await node.admin.audit(kind="queue", subject="mail")
    assert (resumed.action, resumed.actor, paused.reason) == ("resume", "bob", "provider is down")
    first = await node.admin.audit(limit=1)
    second = await node.admin.audit(limit=1, after=first.next)
    assert (second.items, await node.admin.audit(limit=1, before=second.previous)) == ([paused], first)


async def test_a_recurrence_has_its_own_state_runs_and_actors(node):
    @node.handler("report")
    async def report(job):
        if job.payload:
            raise PermanentError("no")

    good, bad = node.recurring("good"), node.recurring("bad")
    for recurrence in (good, bad, bad):
        await recurrence.set("report", Cron("0 3 1 1 *"), recurrence is bad, actor="ada")
    await bad.pause(actor="bob")

    async def last_states():
        return [info.last_state for info in await node.admin.recurring()] == ["failed", "succeeded"]

    await asyncio.gather(*(recurrence.run_now(actor="cy", token="click") for recurrence in (good, bad, bad)))
    await until(last_states)
    assert await bad.run_now(token="click")
    info = await bad.info()
    assert (info.changed_by, info.paused_by, info.upcoming, info.count) == ("ada", "bob", (), 1)
    assert await bad.delete(actor="bob", token="click") is await bad.delete(actor="bob", token="click") is True
    assert [(entry.action, entry.actor) for entry in await node.admin.audit(subject="bad")] == [
        ("delete", "bob"),
        ("run_now", "cy"),
        ("pause", "bob"),
        ("set", "ada"),
    ]
