"""Retention keeps what a retry needs, and leaves no idempotency key without its job."""

from bikesched import PermanentError
from bikesched._store.release import read_sql
from tests.steps.helpers import PATIENCE, declare, error_of, start
from tests.support.nodes import node_of
from tests.support.waiting import until

AGE = """
    UPDATE bikesched_jobs SET created_at = created_at - interval '8 days', ended_at = ended_at - interval '8 days';
    UPDATE bikesched_events SET published_at = published_at - interval '8 days'"""


async def after_retention(node, db, query, expected):
    async def settled():
        await node_of(node).delete_expired()
        return await db.fetchval(query) == expected

    await until(settled)


async def test_a_job_that_failed_before_its_wait_takes_its_event_on_day_8(node, db):
    broken = True

    async def handler(job):
        if broken:
            raise PermanentError
        return await job.wait_for_event("payment", "paid", 1)

    await node.publish("stale", 1)
    await db.execute(AGE)
    await error_of(handle := await start(node, handler))
    await node.publish("paid", 1, "yes")
    await db.execute(AGE)
    await after_retention(node, db, "SELECT array_agg(name) FROM bikesched_events", ["paid"])
    broken = False
    await handle.retry()
    assert await handle.result(PATIENCE) == "yes"


async def test_a_child_is_kept_as_long_as_its_parent_that_succeeded(node, db):
    async def child(job): ...

    async def parent(job):
        await job.call("child", "child")

    declare(node, child)
    await (await node.schedule("child")).result(PATIENCE)
    await (await start(node, parent)).result(PATIENCE)
    await db.execute(AGE + "; UPDATE bikesched_jobs SET ended_at = now() WHERE name = 'parent'")
    await after_retention(node, db, "SELECT count(*) FROM bikesched_jobs", 2)
    await db.execute(AGE)
    await after_retention(node, db, "SELECT count(*) FROM bikesched_jobs", 0)


async def merged(node):
    first, second = [await node.schedule("sync", unique_key="u", idempotency_key=key, delay=600) for key in "ab"]
    assert first.id == second.id
    return first


async def test_a_key_that_was_merged_into_another_job_goes_with_that_job(node):
    await node.admin.delete(id=(await merged(node)).id)
    assert (await node.schedule("sync", idempotency_key="b")).created


async def test_the_upgrade_deletes_orphaned_keys_and_marks_merged_ones(node, db):
    handle = await merged(node)
    await db.execute("""UPDATE bikesched_idempotency_keys SET merged = NULL;
                        INSERT INTO bikesched_idempotency_keys VALUES ('orphan', gen_random_uuid())""")
    await db.fetchval(read_sql("migrations/0002_rolling_upgrades/11_merged_keys.batches.sql"), None)
    assert await db.fetchval("SELECT count(*) FROM bikesched_idempotency_keys") == 2
    await node.admin.delete(id=handle.id)
    assert await db.fetchval("SELECT count(*) FROM bikesched_idempotency_keys") == 0
