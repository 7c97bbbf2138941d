-- One job in full, and events.

-- The recent events that have the name and key of one of a job's waits but were not delivered to it, and why.
CREATE OR REPLACE FUNCTION bikesched_missed_events(job uuid, created timestamptz, job_serial bigint)
RETURNS json LANGUAGE plpgsql :settings AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_agg(missed), '[]') FROM (
            SELECT s.name AS step, e.id, e.name, e.key, bikesched_utc(e.published_at) AS published_at, CASE
                WHEN EXISTS (SELECT FROM bikesched_steps t WHERE t.job_id = job AND t.event_id = e.id)
                    THEN 'taken_already'
                ELSE bikesched_why_ineligible(
                    e.published_at, e.serial, e.taken_at, e.taken_serial, e.expires_at, s.since, s.deadline, created,
                    job_serial, bikesched_now()) END AS why
            FROM bikesched_steps s CROSS JOIN unnest(s.topics) AS wanted (topic) CROSS JOIN LATERAL (
                SELECT e.id, e.name, e.key, e.published_at, e.serial, e.taken_at, e.taken_serial, e.expires_at
                FROM bikesched_events e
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
            CASE WHEN num_nonnulls(j.divergence, j.awaiting) = 2 THEN 'diverged' END,
            CASE WHEN j.run_at <= bikesched_now() THEN j.gate END,
            CASE WHEN j.lane IS NOT NULL AND h.concurrency <= (
                SELECT count(*) FROM bikesched_jobs r WHERE r.state = 'running' AND r.name = j.name
            ) THEN 'concurrency' END,
            CASE WHEN j.lane IS NOT NULL AND (j.begun = 0 OR j.new_attempt) AND h.rate_count IS NOT NULL THEN 'rate' END], NULL)
        FROM bikesched_jobs j LEFT JOIN bikesched_handlers h ON h.name = j.name
        WHERE j.id = job AND j.ended_at IS NULL);
END $$;

-- What a job that is neither running nor ended waits for, and since when.
CREATE OR REPLACE FUNCTION bikesched_current_waits(job uuid) RETURNS json LANGUAGE plpgsql :settings AS $$
DECLARE
    moment timestamptz := bikesched_now();
BEGIN
    RETURN (
        SELECT coalesce(json_agg(json_build_object(
            'kind', kind, 'since', bikesched_utc(since), 'until', bikesched_utc(until), 'step', step,
            'limit', (SELECT b.name FROM bikesched_limit_queue w, bikesched_limit_lines l, bikesched_budgets b
                      WHERE w.job_id = job AND w.step = waits.step AND l.id = ANY (ARRAY[w.line])
                        AND b.digest = ANY (ARRAY[l.blocked_on])))
              ORDER BY since), '[]')
        FROM (
            SELECT CASE WHEN j.run_at > moment THEN CASE WHEN j.error IS NULL THEN 'delay' ELSE 'retry' END
                        WHEN j.gate IS NULL THEN 'slot' ELSE 'permit' END AS kind,
                   greatest(j.created_at, j.started_at, CASE WHEN j.run_at <= moment THEN j.run_at END) AS since,
                   CASE WHEN j.run_at > moment THEN j.run_at END AS until, NULL AS step
            FROM bikesched_jobs j WHERE j.id = job AND num_nonnulls(j.ended_at, j.node_id, j.awaiting) = 0
            UNION ALL
            SELECT CASE WHEN s.children IS NOT NULL THEN 'children' WHEN s.kind IN ('event', 'any_event') THEN 'event'
                        WHEN s.kind = 'receive' THEN 'message' WHEN s.kind IN ('sleep', 'poll') THEN s.kind
                        WHEN bikesched_waits_for_limit(s.state, s.kind, s.wake_at) THEN 'limit' ELSE 'retry' END,
                   s.started_at, s.wake_at, s.name
            FROM bikesched_jobs j, bikesched_steps s
            WHERE j.id = job AND s.job_id = job AND s.name = ANY (j.awaiting) AND s.state = 'waiting') waits);
END $$;

-- Each attempt of a job's steps, oldest first. A step's row stands for those that were not recorded one by one.
CREATE OR REPLACE FUNCTION bikesched_list_attempts(job uuid) RETURNS TABLE (
    step text, kind text, attempt integer, state text, started_at timestamptz, ended_at timestamptz, error text
) LANGUAGE plpgsql STABLE :settings AS $$
BEGIN
    RETURN QUERY
    SELECT a.step COLLATE "default", a.kind, a.attempt, a.state, a.started_at, a.ended_at, a.error::text
    FROM bikesched_step_attempts a WHERE a.job_id = job
    UNION ALL
    SELECT s.name COLLATE "default", s.kind, s.attempts, s.state, greatest(s.started_at, recorded.until), s.ended_at,
           (s.error - 'traceback')::text
    FROM bikesched_steps s CROSS JOIN LATERAL (
        SELECT max(a.ended_at) AS until FROM bikesched_step_attempts a WHERE a.job_id = job
          AND a.step = s.name) recorded
    WHERE s.job_id = job AND (s.ended_at <= recorded.until) IS NOT TRUE
      AND NOT starts_with(s.name, 'bikesched:earlier-failure-')  -- recorded under its first name
      -- A step that a retry has reset, and that the handler has not reached since, has no attempt yet.
      AND (s.state <> 'due' OR s.attempts > 0 OR recorded.until IS NULL)
    ORDER BY 5, 6;
END $$;

CREATE OR REPLACE FUNCTION bikesched_job_detail(job uuid, with_values boolean) RETURNS TABLE (info text, detail text)
LANGUAGE plpgsql :settings AS $$
BEGIN
    RETURN QUERY
    SELECT bikesched_job_json(j.id, true), json_build_object(
        'as_of', bikesched_utc(bikesched_now()), 'max_attempts', j.max_attempts,
        'node', (SELECT n.name FROM bikesched_nodes n WHERE n.id = j.node_id),
        'node_id', j.node_id, 'waits', bikesched_current_waits(j.id),
        'deleting', EXISTS (SELECT FROM bikesched_deletions d WHERE d.job_id = j.id),
        'payload', CASE WHEN with_values THEN j.payload END, 'result', CASE WHEN with_values THEN j.result END,
        'step_results', (SELECT coalesce(json_object_agg(s.name, bikesched_preview(stored)), '{}')
                         FROM bikesched_steps s, coalesce(s.result, bikesched_event_payload(
                             bikesched_shared_event(s.state, s.result, s.event_id))) AS stored
                         WHERE s.job_id = j.id AND with_values AND stored IS NOT NULL AND s.children IS NULL),
        'obstacles', coalesce(bikesched_obstacles(j.id), '{}'),
        'divergence', CASE WHEN j.awaiting IS NOT NULL THEN j.divergence END,
        'missed_events', bikesched_missed_events(j.id, j.created_at, j.serial::bigint))::text
    FROM bikesched_jobs j WHERE j.id = job;
END $$;

-- Up to `wanted` events after the cursor (`past_time`, `past_id`), in the order asked for. Each kind of filter has its
-- own index. The query is planned for each call, so that only the branch and the order that apply are left of it.
-- Once the payloads fill a batch, the remaining events come without theirs.
CREATE OR REPLACE FUNCTION bikesched_list_events(
    event_name text, event_key text, event_reference text, with_values boolean,
    newest_first boolean, wanted integer, past_time timestamptz, past_id uuid
) RETURNS TABLE (
    id uuid, name text, key text, reference text, idempotency_key text, published_at timestamptz,
    expires_at timestamptz, taken_at timestamptz, payload text
) LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    low timestamptz := coalesce(CASE WHEN NOT newest_first THEN past_time END, '-infinity');
    high timestamptz := coalesce(CASE WHEN newest_first THEN past_time END, 'infinity');
    lookup text := CASE WHEN event_reference IS NOT NULL THEN 'reference' WHEN event_key IS NOT NULL THEN 'key'
                        WHEN event_name IS NOT NULL THEN 'name' ELSE 'age' END;
BEGIN
    RETURN QUERY EXECUTE format($query$
        WITH RECURSIVE names (name) AS (
            SELECT coalesce($1, (SELECT min(e.name) FROM bikesched_events e))
            UNION ALL
            SELECT (SELECT min(e.name) FROM bikesched_events e WHERE e.name > n.name) FROM names n
            WHERE n.name IS NOT NULL AND $1 IS NULL
        ), further AS NOT MATERIALIZED (
            SELECT * FROM bikesched_events e WHERE ((e.published_at, e.id) %1$s ($6, $7)) IS NOT FALSE
        )
        SELECT e.id, e.name COLLATE "default", e.key COLLATE "default", e.reference COLLATE "default",
          e.idempotency_key,
               e.published_at, e.expires_at, e.taken_at,
               CASE WHEN $4 AND sum(octet_length(e.payload)) OVER (ORDER BY e.published_at %2$s, e.id %2$s)
                                - octet_length(e.payload) < bikesched_batch_bytes() THEN e.payload END
        FROM (
            (SELECT * FROM further e WHERE $10 = 'reference' AND e.reference = $3
               AND (e.name <> $1 OR e.key <> $2) IS NOT TRUE)
            UNION ALL
            (SELECT e.* FROM names n CROSS JOIN LATERAL (
                SELECT * FROM further e WHERE e.topic = bikesched_digest(n.name, $2) AND e.published_at BETWEEN $8
                  AND $9
                ORDER BY e.published_at %2$s, e.id %2$s LIMIT $5) e WHERE $10 = 'key')
            UNION ALL
            (SELECT * FROM further e WHERE $10 = 'name' AND e.name = $1 AND e.published_at BETWEEN $8 AND $9
             ORDER BY e.published_at %2$s, e.id %2$s LIMIT $5)
            UNION ALL
            (SELECT * FROM further e WHERE $10 = 'age'
               AND e.published_at AT TIME ZONE 'UTC' BETWEEN ($8 AT TIME ZONE 'UTC') AND ($9 AT TIME ZONE 'UTC')
             ORDER BY e.published_at AT TIME ZONE 'UTC' %2$s, e.id %2$s LIMIT $5)
        ) e
        ORDER BY e.published_at %2$s, e.id %2$s LIMIT $5
        $query$, CASE WHEN newest_first THEN '<' ELSE '>' END, CASE WHEN newest_first THEN 'DESC' END)
    USING event_name, event_key, event_reference, with_values, wanted, past_time, past_id, low, high, lookup;
END $$;
