"""What a page reads must not grow with the table. It is measured in rows, so the machine's load has no say."""

from bikesched._store.admin import AdminStore
from bikesched._store.session import Session
from tests.admin.filling import fill

ROWS_READ = """
SELECT sum(pg_stat_get_xact_tuples_returned(oid))::bigint FROM pg_class WHERE starts_with(relname, 'bikesched_jobs')
"""


async def test_the_overview_a_filtered_list_and_a_late_page_read_no_more_in_a_larger_table(make_node, db, monkeypatch):
    async def read_here(store, function, *arguments):
        return await Session(db, "public").call(function, *arguments)

    async def rows_read(*queries):
        async with db.transaction():
            before = await db.fetchval(ROWS_READ)
            for query in queries:
                await query()
            return await db.fetchval(ROWS_READ) - before

    async def measure():
        middle = await db.fetchval("SELECT min(created_at) + interval '10 ms' FROM bikesched_jobs WHERE ending IS NULL")
        late = (await admin.jobs(created_before=middle)).next
        return {
            "overview": await rows_read(admin.counts, admin.queues, admin.attention),
            "first page": await rows_read(admin.jobs),
            "late page": await rows_read(lambda: admin.jobs(after=late)),
            "by name": await rows_read(lambda: admin.jobs(name="job-1", state="succeeded")),
            "rare state": await rows_read(lambda: admin.jobs(state="failed")),
            "no such queue": await rows_read(lambda: admin.jobs(queue="nowhere")),
            "search": await rows_read(lambda: admin.jobs(search="order-4711")),
            "failures": await rows_read(admin.failures),
        }

    async with make_node(work=False) as node:
        admin = node.admin
        monkeypatch.setattr(AdminStore, "_call", read_here)
        await admin.jobs(search="planned while the table is empty"), await admin.jobs(), await admin.counts()
        await fill(db, "failed", 100, at_once=100)
        await fill(db, "succeeded", 105_000, at_once=5_000, names=4)
        smaller = await measure()
        await fill(db, "succeeded", 150_000, at_once=5_000, names=4)
        larger, counts = await measure(), await admin.counts()

    for page in smaller:
        assert 0 < larger[page] <= 1.1 * smaller[page] + 10, page
    assert larger.pop("overview") < 200_000  # counting stops at 100,000, and the estimate reads a sample
    assert max(larger.values()) < 11_000, larger  # a page may touch two sets of 5,000 jobs that share their time
    assert (counts.estimated, counts["failed"]) == ({"succeeded"}, 100)
    assert 200_000 < counts["succeeded"] < 310_000
