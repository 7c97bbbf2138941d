-- Overviews for operators: nodes, queues and failures.

CREATE OR REPLACE FUNCTION bikesched_list_nodes() RETURNS TABLE (
    id uuid, name text, pid integer, slots integer, running integer, queues text[], handlers text[],
    started_at timestamptz, seen_at timestamptz, alive boolean, schema_version integer
) LANGUAGE plpgsql :settings AS $$
BEGIN
    -- Check the expiry too: `dead` is set by another node, and there may be none.
    RETURN QUERY
    SELECT n.id, n.name, n.pid, n.slots, n.running, n.queues, n.handlers, n.started_at, n.seen_at,
           NOT n.dead AND n.expires_at > clock_timestamp(), coalesce(n.schema_version, 1)
    FROM bikesched_nodes n WHERE NOT n.stopped ORDER BY 10 DESC, n.name, n.started_at;
END $$;

-- Whether a live node has a handler for that name and works that queue.
CREATE OR REPLACE FUNCTION bikesched_is_handled(job_name text, job_queue text)
RETURNS boolean LANGUAGE plpgsql :settings AS $$
BEGIN
    RETURN EXISTS (SELECT FROM bikesched_nodes n WHERE NOT n.dead AND n.expires_at > clock_timestamp()
                   AND job_name = ANY (n.handlers) AND (n.queues IS NULL OR job_queue = ANY (n.queues)));
END $$;

CREATE OR REPLACE FUNCTION bikesched_count_lane(counted_lane text)
RETURNS bigint LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    counted bigint := (SELECT count(*) FROM (
        SELECT FROM bikesched_jobs j WHERE j.lane = counted_lane
        UNION ALL  -- its group lanes
        SELECT FROM bikesched_jobs j
        WHERE j.lane BETWEEN E'\t' || counted_lane || E'\t' AND E'\t' || counted_lane || E'\n'
        LIMIT bikesched_exact_up_to() + 1) some_jobs);
BEGIN
    RETURN CASE WHEN counted > bikesched_exact_up_to() THEN bikesched_estimate_count(NULL, counted_lane)
                ELSE counted END;
END $$;

-- The lanes that have jobs, and since when the oldest job of each has been due. Of a fair name it looks at the thousand
-- groups that are next in line.
CREATE OR REPLACE FUNCTION bikesched_lane_ages() RETURNS TABLE (name text, queue text, lane text, since timestamptz)
LANGUAGE sql STABLE AS $$
    -- The first job of each priority in each lane is the one that has been due for longest.
    WITH RECURSIVE first_job (lane, sort_key, since) AS (
        SELECT E'\n' COLLATE "C", ''::bytea, NULL::timestamptz  -- after the group lanes
        UNION ALL
        SELECT next.* FROM first_job CROSS JOIN LATERAL (
            (SELECT j.lane, bikesched_sort_key(j.priority, j.run_at, j.id), greatest(j.run_at, j.created_at)
             FROM bikesched_jobs j
             WHERE j.lane = first_job.lane
               AND bikesched_sort_key(j.priority, j.run_at, j.id) > substr(first_job.sort_key, 1, 4) || '\xff'::bytea
             ORDER BY 2 LIMIT 1)
            UNION ALL
            (SELECT j.lane, bikesched_sort_key(j.priority, j.run_at, j.id), greatest(j.run_at, j.created_at)
             FROM bikesched_jobs j WHERE j.lane > first_job.lane ORDER BY 1, 2 LIMIT 1)
            LIMIT 1) next
    )
    SELECT bikesched_lane_name(lane), bikesched_lane_queue(lane), lane, min(since)
    FROM (
        SELECT lane, since FROM first_job WHERE since IS NOT NULL
        UNION ALL
        SELECT l.lane, job.since FROM bikesched_lanes_with_turns() l
        CROSS JOIN LATERAL (SELECT t.group_lane, t.cursor FROM bikesched_turns t WHERE t.lane = l.lane
                            ORDER BY t.priority, t.changed_in LIMIT 1000) turn
        CROSS JOIN LATERAL (
            SELECT greatest(j.run_at, j.created_at) AS since FROM bikesched_jobs j
            WHERE j.lane = turn.group_lane AND bikesched_sort_key(j.priority, j.run_at, j.id) >= turn.cursor
            ORDER BY bikesched_sort_key(j.priority, j.run_at, j.id) LIMIT 1) job
    ) first_jobs GROUP BY lane
$$;

-- The jobs that are due and have not started, and for how many seconds the oldest has been.
CREATE OR REPLACE FUNCTION bikesched_backlog(only_unhandled boolean)
RETURNS TABLE (name text, queue text, due bigint, oldest_due_age double precision) LANGUAGE plpgsql :settings AS $$
DECLARE
    moment timestamptz := bikesched_now();
BEGIN
    RETURN QUERY
    WITH parts AS (
        SELECT l.name COLLATE "C", l.queue COLLATE "C", bikesched_count_lane(l.lane) AS due, l.since
        FROM bikesched_lane_ages() l
        WHERE NOT only_unhandled OR NOT bikesched_is_handled(l.name, l.queue)
        UNION ALL
        -- Count overdue timers too: while no node works, they are not promoted to their lanes.
        SELECT t.name, t.queue, count(*), min(t.wake_at) FROM (
            SELECT j.name, j.queue, j.wake_at FROM bikesched_jobs j WHERE j.wake_at <= moment AND j.lane IS NULL
            ORDER BY j.wake_at LIMIT bikesched_exact_up_to() + 1) t
        GROUP BY 1, 2 HAVING NOT only_unhandled OR NOT bikesched_is_handled(t.name, t.queue)
        UNION ALL
        -- Count jobs that wait for a permit too, where no live node handles them and so none may be granted.
        SELECT s.name, s.queue, blocked.due, blocked.since
        FROM (SELECT * FROM bikesched_buckets('scheduled') s WHERE NOT bikesched_is_handled(s.name, s.queue) OFFSET 0) s
        CROSS JOIN LATERAL (
            SELECT count(*) AS due, min(t.run_at) AS since FROM (
                SELECT j.gate, j.run_at, j.wake_at FROM bikesched_jobs j
                WHERE (j.state, j.name, j.queue) = ('scheduled', s.name, s.queue) ORDER BY j.created_at LIMIT 1000) t
            WHERE t.gate IN ('group', 'unique') AND t.run_at <= moment AND (t.wake_at <= moment) IS NOT TRUE) blocked
        WHERE blocked.due > 0
    )
    SELECT p.name COLLATE "default", p.queue COLLATE "default", sum(p.due)::bigint,
           greatest(bikesched_seconds(min(p.since), moment), 0)
    FROM parts p GROUP BY p.name, p.queue ORDER BY p.name, p.queue;
END $$;

CREATE OR REPLACE FUNCTION bikesched_list_pauses()
RETURNS TABLE (queue text, until timestamptz, paused_by text, paused_at timestamptz) LANGUAGE plpgsql :settings AS $$
BEGIN
    RETURN QUERY
    SELECT q.queue COLLATE "default", nullif(q.until, 'infinity'), q.paused_by, q.paused_at
    FROM bikesched_paused_queues q WHERE q.until > bikesched_now() ORDER BY q.queue;
END $$;

CREATE OR REPLACE FUNCTION bikesched_list_queues() RETURNS TABLE (
    name text, due bigint, oldest_due_age double precision, scheduled bigint, running bigint, waiting bigint,
    paused boolean, paused_until timestamptz, paused_by text, paused_at timestamptz, nodes bigint, held bigint
) LANGUAGE plpgsql :settings AS $$
DECLARE
    live bikesched_filter;
BEGIN
    live.states := :live_states;
    RETURN QUERY
    WITH counted AS (
        SELECT s.queue, s.state, bikesched_count_buckets(
            jsonb_populate_record(live, jsonb_build_object('queue', s.queue)),
            s.state, array_agg(s.name), array_agg(s.queue)) AS n
        FROM bikesched_buckets_for(live) s GROUP BY s.queue, s.state
    ), backlog AS (
        SELECT b.queue, sum(b.due) AS due, max(b.oldest_due_age) AS age FROM bikesched_backlog(false) b GROUP BY b.queue
    ), pauses AS (
        SELECT * FROM bikesched_list_pauses()
    ), alive AS (
        SELECT n.queues FROM bikesched_list_nodes() n WHERE n.alive
    ), known AS (
        SELECT queue FROM counted UNION SELECT queue FROM pauses UNION SELECT h.queue FROM bikesched_handlers h
        UNION SELECT unnest(queues) FROM alive
    )
    SELECT k.queue, coalesce(b.due, 0)::bigint, b.age, coalesce(c.scheduled, 0), coalesce(c.running, 0),
           coalesce(c.waiting, 0), p.queue IS NOT NULL, p.until, p.paused_by, p.paused_at,
           (SELECT count(*) FROM alive WHERE queues IS NULL OR k.queue = ANY (queues)), coalesce(h.count, 0)
    FROM known k LEFT JOIN backlog b USING (queue) LEFT JOIN pauses p USING (queue) LEFT JOIN (
        SELECT queue, max(n) FILTER (WHERE state = 'scheduled') AS scheduled,
               max(n) FILTER (WHERE state = 'running') AS running, max(n) FILTER (WHERE state = 'waiting') AS waiting
        FROM counted GROUP BY queue) c USING (queue)
    LEFT JOIN (SELECT j.queue, count(*) FROM bikesched_held_jobs() j GROUP BY j.queue) h USING (queue)
    ORDER BY k.queue;
END $$;

CREATE OR REPLACE FUNCTION bikesched_list_failures(filter text) RETURNS TABLE (
    name text, state text, error_group text, count bigint, at_least boolean, example text, example_id uuid,
    first_at timestamptz, last_at timestamptz
) LANGUAGE plpgsql STABLE :settings AS $$
BEGIN
    RETURN QUERY
    WITH failure AS MATERIALIZED (
        SELECT s.name, s.state, s.cut_short, job.*
        FROM bikesched_sample_sizes(bikesched_parse_filter(filter), 5000) s
        CROSS JOIN LATERAL (
            SELECT j.id, j.ended_at, bikesched_error_cause(j.error) AS kind FROM bikesched_jobs j
            WHERE (j.state, j.name, j.queue) = (s.state, s.name, s.queue) ORDER BY j.created_at DESC LIMIT s.share) job
    ), grouped AS (
        SELECT f.name, f.state, f.kind, count(*) AS count, bool_or(f.cut_short) AS at_least,
               (array_agg(f.id ORDER BY f.ended_at DESC))[1] AS id,
               min(f.ended_at) AS first_at, max(f.ended_at) AS last_at
        FROM failure f WHERE f.kind IS NOT NULL GROUP BY 1, 2, 3 ORDER BY 4 DESC, 8 DESC LIMIT 200
    )
    SELECT g.name, g.state, lpad(to_hex(g.kind), 16, '0'), g.count, g.at_least,
           (SELECT bikesched_error_line(j.error) FROM bikesched_jobs j WHERE j.id = g.id), g.id, g.first_at, g.last_at
    FROM grouped g ORDER BY g.count DESC, g.last_at DESC;
END $$;
