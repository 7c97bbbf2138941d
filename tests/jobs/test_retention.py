"""What is kept, and for how long: jobs, events and history."""

import pytest

from bikesched import PermanentError
from tests.support.nodes import QUICK, node_of, reaches
from tests.support.waiting import until


async def end(job):
    await job.step("only", lambda: None)
    if job.payload == "fail":
        raise PermanentError


async def column(db, query):
    return sorted(row[0] for row in await db.fetch(query))


def handling(node, *names):
    for name in names:
        node.handler(name)(end)
    return node


async def leave_old_rows(node, db, *names):
    """An event, and a job of each name, that are 40 days old."""
    for name in names:
        await (await node.schedule(name)).result(20)
    await node.publish("event", 1)
    await db.execute("""
        UPDATE bikesched_jobs SET created_at = now() - interval '40 days', ended_at = now() - interval '40 days';
        UPDATE bikesched_events SET published_at = now() - interval '40 days'""")


async def a_round_leaves(node, db, names):
    async def settled():  # the node's own round may be holding some of the rows
        return await column(db, "SELECT name FROM bikesched_jobs UNION ALL SELECT name FROM bikesched_events") == names

    await node_of(node).delete_expired()
    await until(settled)


async def test_ended_jobs_go_with_their_steps_and_keys_each_after_its_own_retention(make_node, db):
    async with make_node(retention=None, failed_retention=None) as node:
        node.handler("end")(end)
        await (await node.schedule("end", idempotency_key="k")).result(20)
        await reaches(await node.schedule("end", "fail"), "failed")
        await (await node.schedule("end", delay=3600)).cancel()
        await node.schedule("end", delay=3600)
        await node.schedule("end", reference="recent", delay=3600)
        await node.job(await db.fetchval("SELECT id FROM bikesched_jobs WHERE reference = 'recent'")).cancel()
    await db.execute("""
        UPDATE bikesched_jobs SET created_at = created_at - interval '90 days';
        UPDATE bikesched_jobs SET ended_at = ended_at - interval '8 days' WHERE reference IS NULL""")
    async with handling(make_node(), "end") as node:
        await until(lambda: db.fetchval("SELECT count(*) = 3 FROM bikesched_jobs"))
        left = await column(db, "SELECT coalesce(reference, state) FROM bikesched_jobs")
        assert left == ["failed", "recent", "scheduled"]
        assert await db.fetchval("SELECT count(*) FROM bikesched_steps") == 1
        assert (await node.schedule("end", idempotency_key="k")).created
    async with handling(make_node(retention=None, failed_retention=0), "end"):
        await until(lambda: db.fetchval("SELECT count(*) = 0 FROM bikesched_jobs WHERE state = 'failed'"))
        assert await db.fetchval("SELECT count(*) FROM bikesched_jobs WHERE reference = 'recent'") == 1


@pytest.mark.parametrize("longer", [None, 50 * 86400])
async def test_the_longest_retention_among_the_live_nodes_applies(make_node, db, longer):
    async with handling(make_node(retention=longer, failed_retention=longer), "end", "bad") as old:
        await reaches(await old.schedule("bad", "fail"), "failed")
        await leave_old_rows(old, db, "end")
        await (new := handling(make_node(), "end", "bad")).start()
        await a_round_leaves(new, db, ["bad", "end", "event"])
    await a_round_leaves(new, db, [])


async def test_a_name_that_no_live_node_handles_keeps_its_jobs_until_it_counts_as_retired(make_node, db):
    async def an_hour_passes():
        await db.execute("""
            UPDATE bikesched_nodes SET started_at = started_at - interval '1 hour';
            UPDATE bikesched_nodes SET expires_at = expires_at - interval '1 hour' WHERE dead""")

    async with handling(make_node(retention=None), "current", "retired") as fleet:
        await leave_old_rows(fleet, db, "current", "retired")
    async with make_node() as script:
        await an_hour_passes()
        await a_round_leaves(script, db, ["current", "event", "retired"])
    async with handling(make_node(), "current") as successor:
        await a_round_leaves(successor, db, ["event", "retired"])
        await an_hour_passes()
        await a_round_leaves(successor, db, [])


async def test_a_live_job_keeps_its_children_and_the_events_that_it_sees(make_node, db):
    node = make_node(retention=0)
    child = node.handler("end")(end)

    @node.handler("parent")
    async def parent(job):
        await job.call("child", child)
        await job.wait_for_event("go", "go", 1)
        return await job.wait_for_event("early", "early", 1)

    await node.start()
    await node.publish("last-week", 1)
    await db.execute("UPDATE bikesched_events SET published_at = published_at - interval '7 days'")
    handle = await node.schedule(parent)
    await node.publish("early", 1)
    await node.publish("short-lived", 1, ttl=0.01)
    await until(lambda: db.fetchval("SELECT count(*) = 1 FROM bikesched_jobs WHERE state = 'succeeded'"))
    unrelated = await node.schedule(child)
    await until(lambda: db.fetchval("SELECT count(*) = 0 FROM bikesched_jobs WHERE id = $1", unrelated.id))
    await until(lambda: db.fetchval("SELECT count(*) = 1 FROM bikesched_events"))
    assert await column(db, "SELECT name FROM bikesched_events") == ["early"]
    assert await db.fetchval("SELECT count(*) FROM bikesched_jobs WHERE parent_id = $1", handle.id) == 1
    await node.publish("go", 1)
    await until(lambda: db.fetchval("SELECT NOT EXISTS (TABLE bikesched_jobs) AND NOT EXISTS (TABLE bikesched_events)"))


async def test_a_heap_of_expired_jobs_goes_in_small_batches_while_dispatch_goes_on(make_node, db):
    async with make_node(work=False) as producer:
        await producer.schedule_many("old", range(5500))
    await db.execute("""
        UPDATE bikesched_jobs
        SET state = 'succeeded', lane = NULL, created_at = '2020-01-01 00:00Z', ended_at = '2020-01-01 00:00Z';
        CREATE TABLE batches (size bigint);
        CREATE FUNCTION note_batch() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN
            PERFORM pg_advisory_xact_lock(1);
            INSERT INTO batches SELECT count(*) FROM deleted;
            RETURN NULL;
        END $$;
        CREATE TRIGGER note_batch AFTER DELETE ON bikesched_jobs REFERENCING OLD TABLE AS deleted
        EXECUTE FUNCTION note_batch();
        SELECT pg_advisory_lock(1)""")
    async with make_node() as node:
        await until(lambda: db.fetchval("SELECT count(*) FROM pg_locks WHERE objid = 1 AND NOT granted"))
        await (await node.schedule(node.handler("end")(end))).result(20)
        await db.execute("SELECT pg_advisory_unlock(1)")
        await until(lambda: db.fetchval("SELECT sum(size) = 5500 FROM batches"))
    assert await db.fetchval("SELECT max(size) FROM batches") <= 1000


async def test_history_has_every_change_of_state_until_it_expires(make_node, db):
    async def flaky(job):
        if job.attempt == 1:
            raise ValueError("first try")

    for history in (None, 3600):
        async with make_node(history=history) as node:
            handle = await node.schedule(node.handler("flaky", retry=QUICK)(flaky))
            await handle.result(20)
    rows = await db.fetch("SELECT job_id, state, attempt, error->>'message' FROM bikesched_history ORDER BY id")
    assert {row["job_id"] for row in rows} == {handle.id}
    assert [tuple(row)[1:] for row in rows] == [
        ("scheduled", 1, None),
        ("running", 1, None),
        ("scheduled", 2, "first try"),
        ("running", 2, None),
        ("succeeded", 2, None),
    ]
    await db.execute("UPDATE bikesched_history SET expires_at = expires_at - interval '1 hour' WHERE attempt = 1")
    async with make_node():
        await until(lambda: db.fetchval("SELECT count(*) = 3 FROM bikesched_history"))


async def test_a_restart_does_not_let_a_shorter_retention_in(make_node, db):
    async with handling(make_node(), "mail") as mailer:
        await db.execute("UPDATE bikesched_nodes SET started_at = started_at - interval '1 hour'")
        async with handling(make_node(retention=None), "pay") as payer:
            await until(lambda: db.fetchval("SELECT count(*) = 2 FROM bikesched_nodes"))
            await leave_old_rows(payer, db, "pay")
        await node_of(mailer).delete_expired()  # the payer is being deployed
    assert await db.fetchval("SELECT count(*) FROM bikesched_jobs") == 1
