"""Ended jobs made by SQL, many more than a test could run."""

FILL = """
INSERT INTO bikesched_jobs (id, created_at, run_at, ended_at, priority, run, state, name, queue, payload, reference,
                            ending, error)
SELECT gen_random_uuid(), at, at, at, 0, 1, $1, 'job-' || n / $3 % $4, 'default', 'null', 'order-' || n,
       nullif($1, 'succeeded'),
       CASE WHEN $1 = 'failed' THEN jsonb_build_object('type', 'KeyError', 'message', 'no order ' || n) END
FROM generate_series(0, $2 - 1) n, LATERAL (SELECT now() - interval '1 day' + n / $3 * interval '1 ms') AS created (at)
"""


async def fill(db, state, count, at_once=1, names=1):
    """Each `at_once` jobs share a time of creation and one of the names `job-0`, `job-1` and so on."""
    await db.execute(FILL, state, count, at_once, names)
