-- One job in full, and events.

-- The recent events that have the name and key of one of a job's waits but were not delivered to it, and why.
CREATE OR REPLACE FUNCTION bikesched_missed_events(job uuid, created timestamptz)
RETURNS json LANGUAGE plpgsql :settings AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_agg(missed), '[]') FROM (
            SELECT s.name AS step, e.id, e.name, e.key, bikesched_utc(e.published_at) AS published_at, CASE
                WHEN EXISTS (SELECT FROM bikesched_steps t WHERE t.job_id = job AND t.event_id = e.id)
                    THEN 'taken_already'
                ELSE bikesched_why_ineligible(
                    e.published_at, e.taken_at, e.expires_at, s.since, s.deadline, created, bikesched_now()) END AS why
            FROM bikesched_steps s CROSS JOIN unnest(s.topics) AS wanted (topic) CROSS JOIN LATERAL (
                SELECT e.id, e.name, e.key, e.published_at, e.taken_at, e.expires_at FROM bikesched_events e
                WHERE e.topic = wanted.topic ORDER BY e.published_at DESC LIMIT 5) e
            WHERE s.job_id = job AND s.state IN ('waiting', 'timed_out') AND s.kind <> 'poll' LIMIT 100) missed
        WHERE why IS NOT NULL);
END $$;

-- What keeps a job that has not ended from running, apart from its own waits.
CREATE OR REPLACE FUNCTION bikesched_obstacles(job uuid) RETURNS text[] LANGUAGE plpgsql :settings AS $$
BEGIN
    RETURN (
        SELECT array_remove(ARRAY[
            CASE WHEN j.node_id IS NOT NULL
                  AND NOT EXISTS (SELECT FROM bikesched_list_nodes() n WHERE n.id = j.node_id AND n.alive)
                 THEN 'dead_node' END,
            CASE WHEN j.node_id IS NULL AND NOT bikesched_is_handled(j.name, j.queue) THEN 'unhandled' END,
            CASE WHEN j.node_id IS NULL AND j.queue IN (SELECT queue FROM bikesched_list_pauses()) THEN 'paused' END,
            CASE WHEN j.run_at <= bikesched_now() THEN j.gate END,
            CASE WHEN j.lane IS NOT NULL AND h.concurrency <= (
                SELECT count(*) FROM bikesched_jobs r WHERE r.state = 'running' AND r.name = j.name
            ) THEN 'concurrency' END,
            CASE WHEN j.lane IS NOT NULL AND j.begun = 0 AND h.rate_count IS NOT NULL THEN 'rate' END], NULL)
        FROM bikesched_jobs j LEFT JOIN bikesched_handlers h ON h.name = j.name
        WHERE j.id = job AND j.ended_at IS NULL);
END $$;

CREATE OR REPLACE FUNCTION bikesched_job_detail(job uuid, with_values boolean) RETURNS TABLE (info text, detail text)
LANGUAGE plpgsql :settings AS $$
BEGIN
    RETURN QUERY
    SELECT bikesched_job_json(j.id, true), json_build_object(
        'as_of', bikesched_utc(bikesched_now()), 'max_attempts', j.max_attempts,
        'node', (SELECT n.name FROM bikesched_nodes n WHERE n.id = j.node_id),
        'payload', CASE WHEN with_values THEN j.payload END, 'result', CASE WHEN with_values THEN j.result END,
        'step_results', (SELECT coalesce(json_object_agg(s.name, bikesched_left(s.result, 4000)), '{}')
                         FROM bikesched_steps s
                         WHERE s.job_id = j.id AND with_values AND s.result IS NOT NULL AND s.children IS NULL),
        'obstacles', coalesce(bikesched_obstacles(j.id), '{}'),
        'missed_events', bikesched_missed_events(j.id, j.created_at))::text
    FROM bikesched_jobs j WHERE j.id = job;
END $$;

-- Lists events newest first, starting after the cursor (`past_time`, `past_id`). Each kind of filter has its own index,
-- and only the branch of the UNION for that index runs.
CREATE OR REPLACE FUNCTION bikesched_list_events(
    event_name text, event_key text, event_reference text, with_values boolean, wanted integer,
    past_time timestamptz, past_id uuid
) RETURNS TABLE (
    id uuid, name text, key text, reference text, idempotency_key text, published_at timestamptz,
    expires_at timestamptz, taken_at timestamptz, payload text
) LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    high timestamptz := coalesce(past_time, 'infinity');
    lookup text := CASE WHEN event_reference IS NOT NULL THEN 'reference' WHEN event_key IS NOT NULL THEN 'key'
                     WHEN event_name IS NOT NULL THEN 'name' ELSE 'age' END;
BEGIN
    RETURN QUERY
    WITH RECURSIVE names (name) AS (
        SELECT coalesce(event_name, (SELECT min(e.name) FROM bikesched_events e))
        UNION ALL
        SELECT (SELECT min(e.name) FROM bikesched_events e WHERE e.name > n.name) FROM names n
        WHERE n.name IS NOT NULL AND event_name IS NULL
    ), earlier AS NOT MATERIALIZED (
        SELECT * FROM bikesched_events e WHERE (past_id IS NULL OR (e.published_at, e.id) < (past_time, past_id))
    )
    SELECT e.id, e.name COLLATE "default", e.key COLLATE "default", e.reference COLLATE "default", e.idempotency_key,
           e.published_at, e.expires_at, e.taken_at, CASE WHEN with_values THEN e.payload END
    FROM (
        (SELECT * FROM earlier e WHERE lookup = 'reference' AND e.reference = event_reference
           AND (e.name <> event_name OR e.key <> event_key) IS NOT TRUE)
        UNION ALL
        (SELECT e.* FROM names n CROSS JOIN LATERAL (
            SELECT * FROM earlier e WHERE e.topic = bikesched_digest(n.name, event_key) AND e.published_at <= high
            ORDER BY e.published_at DESC, e.id DESC LIMIT wanted) e WHERE lookup = 'key')
        UNION ALL
        (SELECT * FROM earlier e WHERE lookup = 'name' AND e.name = event_name AND e.published_at <= high
         ORDER BY e.published_at DESC, e.id DESC LIMIT wanted)
        UNION ALL
        (SELECT * FROM earlier e WHERE lookup = 'age' AND e.published_at AT TIME ZONE 'UTC' <= high AT TIME ZONE 'UTC'
         ORDER BY e.published_at AT TIME ZONE 'UTC' DESC, e.id DESC LIMIT wanted)
    ) e
    ORDER BY e.published_at DESC, e.id DESC LIMIT wanted;
END $$;
