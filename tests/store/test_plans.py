"""The hot path reads few rows, through the intended indexes, with plans that were made while the table was tiny."""

import json
from typing import NamedTuple
from uuid import uuid4

import pytest

from bikesched._store.scripts import install_script

MANY = 2000  # jobs of each kind
FEW = 10  # jobs that one call handles
MOST_ROWS = 10 * FEW

# Job names say what kind of job each is. Only the first FEW timers are overdue.
ADD_JOBS = f"""
    INSERT INTO bikesched_jobs (
        id, created_at, run_at, priority, name, queue, payload, state, run, lane, wake_at, node_id, awaiting, ended_at)
    SELECT gen_random_uuid(), now(), coalesce(wake_at, now()), 0, name, 'default', 'null', state,
           (state <> 'scheduled')::integer,
           CASE WHEN name LIKE 'due%' THEN bikesched_lane(name, 'default', 0, 0, 0) END, wake_at,
           CASE WHEN state = 'running' THEN $2::uuid END, CASE WHEN state = 'waiting' THEN ARRAY['sleep'] END,
           CASE WHEN state = 'succeeded' THEN now() END
    FROM generate_series(1, $1) n, LATERAL (VALUES
        ('due-a', 'scheduled', NULL), ('due-b', 'scheduled', NULL), ('due-elsewhere', 'scheduled', NULL),
        ('delayed', 'scheduled', now() + CASE WHEN n <= {FEW} THEN interval '-1 s' ELSE interval '1 day' END),
        ('waiting', 'waiting', now() + interval '1 day'), ('running', 'running', NULL), ('ended', 'succeeded', NULL)
    ) AS kind (name, state, wake_at)
"""

# For the table, the rows read by sequential scans. For an index, the entries read.
ROWS_READ = """
    SELECT oid::regclass::text, pg_stat_get_xact_tuples_returned(oid) FROM pg_class
    WHERE oid = 'bikesched_jobs'::regclass
       OR oid IN (SELECT indexrelid FROM pg_index WHERE indrelid = 'bikesched_jobs'::regclass)
"""

NODE = "00000000-0000-0000-0000-000000000001"
BY_ID, BY_LANE, BY_TIMER = "bikesched_jobs_pkey", "bikesched_jobs_claimable", "bikesched_jobs_wake_times"


class Call(NamedTuple):
    query: str  # returns whether the call did its work; {running} stands for the ids of FEW running jobs
    indexes: tuple[str, ...]  # the one that it depends on most comes first


def claim(*names):
    lanes = ", ".join(f"bikesched_lane('{name}', 'default', 0, 0, 0)" for name in names)
    cursors = ", ".join("bytea ''" for _ in names)
    arguments = f"'{NODE}', NULL, {FEW}, ARRAY[{lanes}], ARRAY[{cursors}], '\\xffffffff', NULL"
    return Call(f"SELECT count(id) = {FEW} FROM bikesched_claim({arguments})", (BY_LANE,))


CALLS = {
    "claim from one lane": claim("due-a"),
    "claim from several lanes": claim("due-a", "due-b"),
    "finish": Call(
        f"""SELECT lost IS NULL
            FROM bikesched_finish('{NODE}', ARRAY['running'], {{running}}, ARRAY[1], ARRAY['null'], NULL)""",
        (BY_ID,),
    ),
    "finish with a retry": Call(
        f"""SELECT cardinality(lost) = 0 FROM bikesched_finish('{NODE}', NULL, NULL, NULL, NULL, (
                SELECT json_agg(json_build_object('id', id, 'run', 1, 'kind', 'retrying', 'delay', 3600))::text
                FROM unnest({{running}}) id))""",
        (BY_ID,),
    ),
    "poll": Call(
        "SELECT cardinality(lanes) = 3 AND next_timer IS NOT NULL FROM bikesched_poll({running})",
        (BY_LANE, BY_TIMER, BY_ID),
    ),
    "promote timers": Call(f"SELECT promoted = {FEW} FROM bikesched_promote_timers()", (BY_TIMER, BY_ID)),
}

each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@pytest.fixture(autouse=True)
async def tiny_table(db):
    await db.execute(install_script(None))
    await db.execute("ALTER TABLE bikesched_jobs SET (autovacuum_enabled = false)")  # it would make the plans anew
    await db.execute(ADD_JOBS, FEW, NODE)


async def rows_read(db, call):
    """Makes the call, and returns how many rows it read from the jobs table and from each index that it used."""
    ids = await db.fetchval(f"SELECT ARRAY(SELECT id FROM bikesched_jobs WHERE state = 'running' LIMIT {FEW})::text")
    async with db.transaction():
        before = dict(await db.fetch(ROWS_READ))
        assert await db.fetchval(call.query.format(running=f"'{ids}'::uuid[]"))
        after = dict(await db.fetch(ROWS_READ))
    return {name: count - before[name] for name, count in after.items() if count > before[name]}


async def rows_read_after_growth(db, call):
    await rows_read(db, call)  # the connection keeps the plans that this makes
    await db.execute(ADD_JOBS, MANY, NODE)
    return await rows_read(db, call)


@each_call
@pytest.mark.parametrize("analyzed", [False, True], ids=["no statistics", "statistics of a tiny table"])
async def test_a_plan_made_for_a_tiny_table_reads_few_rows_of_a_large_one(db, call, analyzed):
    if analyzed:
        await db.execute("VACUUM ANALYZE bikesched_jobs")
    read = await rows_read_after_growth(db, call)
    assert read.keys() == set(call.indexes)
    assert sum(read.values()) <= MOST_ROWS, read


@each_call
async def test_the_measurement_notices_a_missing_index(db, call):
    index = call.indexes[0]
    await db.execute(f"ALTER TABLE bikesched_jobs DROP CONSTRAINT IF EXISTS {index}; DROP INDEX IF EXISTS {index}")
    assert sum((await rows_read_after_growth(db, call)).values()) >= MANY


async def test_the_wal_of_a_claim_leaves_out_the_payload(db):
    payloads = [json.dumps("x" * 1000)] * FEW
    insert = "SELECT bikesched_insert_jobs(true, false, NULL, $1, $2, ARRAY[$3], '{default}', '{0}')"
    for name in ("n" * length for length in range(1, 9)):  # each pads the row differently
        await db.execute(insert, [uuid4() for _ in payloads], payloads, name)
        [explained] = json.loads(await db.fetchval(f"EXPLAIN (ANALYZE, WAL, FORMAT JSON) {claim(name).query}"))
        assert await db.fetchval("SELECT count(node_id) FROM bikesched_jobs WHERE name = $1", name) == FEW
        whole_pages = 8192 * explained["Plan"]["WAL FPI"]  # after a checkpoint
        assert explained["Plan"]["WAL Bytes"] - whole_pages < 800 * FEW, name
