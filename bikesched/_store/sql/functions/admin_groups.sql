-- The groups that have the most due jobs, counting those that wait for a permit. It reads at most 20,000 scheduled
-- jobs, the oldest of each bucket. For the buckets that have more, it also samples a thousand pages of the table.
CREATE OR REPLACE FUNCTION bikesched_largest_groups(filter text, wanted integer)
RETURNS TABLE (name text, "group" text, due bigint, estimated boolean, oldest_due_age double precision)
LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    moment timestamptz := bikesched_now();
    sampled real := least(1, 1000.0 * current_setting('block_size')::integer
                             / greatest(pg_relation_size('bikesched_jobs'), 1));
BEGIN
    IF NOT EXISTS (SELECT FROM bikesched_jobs j WHERE j.group_digest IS NOT NULL AND j.ended_at IS NULL
                   ORDER BY j.group_digest LIMIT 1) THEN
        RETURN;
    END IF;
    RETURN QUERY
    WITH bucket AS MATERIALIZED (
        SELECT * FROM bikesched_sample_sizes(bikesched_parse_filter(filter), 20000)
    ), seen AS (
        SELECT b.name COLLATE "C", b.queue COLLATE "C", job.*, 1::real AS weight, false AS from_sample,
               b.cut_short AND sampled < 1 AS inexact
        FROM bucket b CROSS JOIN LATERAL (
            SELECT j.group_key, j.run_at, j.created_at FROM bikesched_jobs j
            WHERE (j.state, j.name, j.queue) = (b.state, b.name, b.queue) ORDER BY j.created_at LIMIT b.share) job
        UNION ALL
        SELECT j.name, j.queue, j.group_key, j.run_at, j.created_at, 1 / sampled, true, sampled < 1
        FROM bikesched_jobs j TABLESAMPLE SYSTEM (100 * sampled) REPEATABLE (0)
        WHERE (SELECT bool_or(b.cut_short) FROM bucket b) AND j.state = 'scheduled'
          AND (j.name, j.queue) IN (SELECT b.name COLLATE "C", b.queue COLLATE "C" FROM bucket b WHERE b.cut_short)
    ), in_bucket AS (
        SELECT s.name, s.group_key, bool_or(s.inexact) AS inexact, min(greatest(s.run_at, s.created_at)) AS since,
               greatest(count(*) FILTER (WHERE NOT s.from_sample),
                        sum(s.weight::float8) FILTER (WHERE s.from_sample)) AS due
        FROM seen s WHERE s.group_key IS NOT NULL AND s.run_at <= moment GROUP BY s.name, s.queue, s.group_key
    )
    SELECT g.name COLLATE "default", g.group_key, sum(g.due)::bigint, bool_or(g.inexact),
           greatest(bikesched_seconds(min(g.since), moment), 0)
    FROM in_bucket g GROUP BY g.name, g.group_key ORDER BY 3 DESC, 1, 2 LIMIT wanted;
END $$;
