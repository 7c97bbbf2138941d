-- What nodes report of their work, and the charts and statistics that are made of it. Reports are stamped with real
-- time.

-- Adds what a node has done since its last heartbeat. `reports` is a JSON array of rows of bikesched_name_activity.
CREATE OR REPLACE FUNCTION bikesched_report_activity(node uuid, reports text)
RETURNS void LANGUAGE plpgsql :settings AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    PERFORM set_config('synchronous_commit', 'off', true);  -- only statistics can be lost
    WITH given AS (
        SELECT * FROM jsonb_populate_recordset(NULL::bikesched_name_activity, reports::jsonb)
    ), of_node AS (
        INSERT INTO bikesched_activity (at, node_id, started, succeeded, failed, queue_delay, failed_steps)
        SELECT moment, node, 0, 0, 0, 0, sum(failed_steps) FROM given HAVING sum(failed_steps) > 0
    )
    INSERT INTO bikesched_name_activity AS a
    SELECT name, date_bin('1 minute', moment, 'epoch'), started, succeeded, failed, failed_steps, queue_delay, run_times
    FROM given ORDER BY name  -- nodes lock the rows in this order
    ON CONFLICT (name, at) DO UPDATE
    SET started = a.started + excluded.started, succeeded = a.succeeded + excluded.succeeded,
        failed = a.failed + excluded.failed, failed_steps = a.failed_steps + excluded.failed_steps,
        queue_delay = a.queue_delay + excluded.queue_delay, run_times = a.run_times || coalesce((
            SELECT jsonb_object_agg(key, value::bigint + coalesce((a.run_times->key)::bigint, 0))
            FROM jsonb_each(excluded.run_times)), '{}');
END $$;

-- The last `points` periods of `seconds` each, up to now, for one job name or with NULL for all.
CREATE OR REPLACE FUNCTION bikesched_list_activity(seconds double precision, points integer, job_name text)
RETURNS TABLE (
    at timestamptz, started bigint, succeeded bigint, failed bigint, failed_steps bigint, queue_delay double precision
) LANGUAGE plpgsql :settings AS $$
DECLARE
    period interval := seconds * interval '1 second';
    until timestamptz := clock_timestamp();
    due_since timestamptz := until - (bikesched_now() - least(
        (SELECT min(l.since) FROM bikesched_lane_ages() l WHERE l.name = coalesce(job_name, l.name)),
        (SELECT min(j.wake_at) FROM bikesched_jobs j WHERE j.wake_at IS NOT NULL AND job_name IS NULL)));
BEGIN
    RETURN QUERY
    SELECT start, coalesce(t.started, 0)::bigint, coalesce(t.succeeded, 0)::bigint, coalesce(t.failed, 0)::bigint,
           coalesce(t.failed_steps, 0)::bigint,
           CASE WHEN t.started > 0 THEN t.delay / t.started
                WHEN due_since < start + period THEN bikesched_seconds(due_since, start + period) END
    FROM generate_series(until - points * period, until - period, period) start CROSS JOIN LATERAL (
        SELECT sum(a.started) AS started, sum(a.succeeded) AS succeeded, sum(a.failed) AS failed,
               sum(a.failed_steps) AS failed_steps, sum(a.queue_delay) AS delay
        FROM (
            SELECT a.started, a.succeeded, a.failed, a.failed_steps, a.queue_delay FROM bikesched_activity a
            WHERE job_name IS NULL AND a.at >= start AND a.at < start + period
            UNION ALL
            SELECT a.started, a.succeeded, a.failed, a.failed_steps, a.queue_delay FROM bikesched_name_activity a
            WHERE a.name = job_name AND a.at >= start AND a.at < start + period) a) t
    ORDER BY start;
END $$;

-- The median and 95th percentile of a name's run times, over the latest 15 minutes in which it ran since that time.
CREATE OR REPLACE FUNCTION bikesched_run_times(job_name text, since timestamptz)
RETURNS TABLE (median double precision, p95 double precision) LANGUAGE sql STABLE AS $$
    SELECT 2 ^ (min(bin) FILTER (WHERE share >= 0.5) / 4.0), 2 ^ (min(bin) FILTER (WHERE share >= 0.95) / 4.0)
    FROM (
        SELECT key::float8 AS bin,
               sum(sum(value::float8)) OVER (ORDER BY key::float8) / sum(sum(value::float8)) OVER () AS share
        FROM (SELECT a.run_times FROM bikesched_name_activity a WHERE a.name = job_name AND a.at >= since
              ORDER BY a.at DESC LIMIT 15) latest, jsonb_each(latest.run_times)
        GROUP BY key::float8) bins
$$;

-- For each name that has a handler, live or failed jobs, or activity, or for `job_name` alone: its failed jobs, and
-- what
-- nodes reported in the last `seconds`. The trends divide that time into `points` periods.
CREATE OR REPLACE FUNCTION bikesched_name_statistics(job_name text, seconds double precision, points integer)
RETURNS TABLE (
    name text, failed bigint, failing boolean, started bigint, succeeded bigint, failed_attempts bigint,
    failed_steps bigint, median_run_time double precision, p95_run_time double precision,
    succeeded_trend bigint[], failure_trend bigint[]
) LANGUAGE plpgsql :settings AS $$
DECLARE
    since timestamptz := bikesched_after(clock_timestamp(), -seconds);
    f bikesched_filter;
BEGIN
    f.name := job_name;
    RETURN QUERY
    WITH bucket AS (
        SELECT b.*, (SELECT max(j.created_at) FROM bikesched_jobs j
                     WHERE (j.state, j.name, j.queue) = (b.state, b.name, b.queue)) AS newest
        FROM bikesched_buckets_for(f) b
    ), failures AS (
        SELECT b.name, max(b.newest) AS newest, bikesched_count_buckets(
            jsonb_populate_record(f, jsonb_build_object('name', b.name)),
            b.state, array_agg(b.name), array_agg(b.queue)) AS count
        FROM bucket b WHERE b.state IN ('failed', 'compensation_failed') GROUP BY b.name, b.state
    ), names AS (
        SELECT b.name COLLATE "C", max(b.newest) FILTER (WHERE b.state = 'succeeded') AS newest_success
        FROM (SELECT b.name, b.state, b.newest FROM bucket b
              UNION ALL
              SELECT h.name, NULL, NULL FROM bikesched_handlers h WHERE h.name = coalesce(job_name, h.name)) b
        GROUP BY b.name
    )
    SELECT n.name COLLATE "default", coalesce(x.count, 0)::bigint,
           coalesce(x.newest >= coalesce(n.newest_success, '-infinity'), false)
               OR t.failed + t.failed_steps >= greatest(5, t.succeeded / 9.0),
           t.started::bigint, t.succeeded::bigint, t.failed::bigint, t.failed_steps::bigint, r.median, r.p95,
           t.succeeded_trend, t.failure_trend
    FROM names n
    LEFT JOIN (SELECT x.name, sum(x.count) AS count, max(x.newest) AS newest FROM failures x GROUP BY x.name) x
        ON x.name = n.name
    CROSS JOIN LATERAL bikesched_run_times(n.name, since) r
    CROSS JOIN LATERAL (
        SELECT coalesce(sum(p.started), 0) AS started, coalesce(sum(p.succeeded), 0) AS succeeded,
               coalesce(sum(p.failed), 0) AS failed, coalesce(sum(p.failed_steps), 0) AS failed_steps,
               array_agg(coalesce(p.succeeded, 0)::bigint ORDER BY point) AS succeeded_trend,
               array_agg(coalesce(p.failed + p.failed_steps, 0)::bigint ORDER BY point) AS failure_trend
        FROM generate_series(1, points) point LEFT JOIN (
            SELECT least(width_bucket(bikesched_seconds(since, a.at), 0, seconds, points), points) AS point,
                   sum(a.started) AS started, sum(a.succeeded) AS succeeded, sum(a.failed) AS failed,
                   sum(a.failed_steps) AS failed_steps
            FROM bikesched_name_activity a WHERE a.name = n.name AND a.at >= since GROUP BY 1) p USING (point)) t;
END $$;
