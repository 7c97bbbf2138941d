"""Fair jobs read few rows, with plans that were made while the tables were tiny."""

import pytest

from bikesched._store.scripts import install_script

ADD_JOBS = """
    SELECT bikesched_insert_jobs(true, false, NULL, array_agg(gen_random_uuid()), array_agg('null'::text), ARRAY['job'],
                                 groups => array_agg(nullif(n / 3, $1 / 3)::text))
    FROM generate_series($1::integer, $2::integer) n
"""
CLAIM = """
    SELECT count(id) FROM bikesched_claim(
        gen_random_uuid(), NULL, 10, ARRAY[bikesched_lane('job', 'default', 0, 0, 0)], ARRAY[bytea ''], '\\xffffffff',
        NULL, fair => true)
"""
ROWS_READ = """
    SELECT oid::regclass::text, pg_stat_get_xact_tuples_returned(oid) FROM pg_class
    WHERE relname ~ '^bikesched_(jobs|turns)'
"""


@pytest.mark.parametrize("analyzed", [False, True], ids=["no statistics", "statistics of tiny tables"])
async def test_storing_claiming_and_polling_do_not_read_other_groups(db, analyzed):
    async def rows_read(first):
        async with db.transaction():
            before = dict(await db.fetch(ROWS_READ))
            await db.execute(ADD_JOBS, first, first + 29)
            assert await db.fetchval(CLAIM) == 10
            await db.execute("SELECT bikesched_poll('{}')")
            return {name: count - before[name] for name, count in await db.fetch(ROWS_READ) if count > before[name]}

    await db.execute(install_script(None))
    await db.execute("""ALTER TABLE bikesched_jobs SET (autovacuum_enabled = false);
                        ALTER TABLE bikesched_turns SET (autovacuum_enabled = false)""")
    await db.execute("INSERT INTO bikesched_handlers (name, queue, priority, fair) VALUES ('job', 'default', 0, true)")
    await db.execute(ADD_JOBS, 0, 8)
    if analyzed:
        await db.execute("VACUUM ANALYZE bikesched_jobs, bikesched_turns")
    await rows_read(30)  # the connection keeps the plans that this makes
    await db.execute(ADD_JOBS, 60, 6000)
    read = await rows_read(9000)
    assert sum(read.values()) < 400, read
