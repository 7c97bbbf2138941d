-- What a run writes while it runs: steps, their completion order, and progress. Also the backends of transaction steps.

-- Stores steps for the runs that still own their jobs, and settles those that wait. Resending a stored revision changes
-- nothing, and returns the step's current state. A step that was simply stored as sent returns no row. `n` is the
-- step's position in the argument arrays, from 1. A step is `skipped` if another transaction has locked it or its job.
CREATE OR REPLACE FUNCTION bikesched_record_steps(
    node uuid, job_ids uuid[], runs integer[], names text[], kinds text[], states text[], revisions integer[],
    sequences integer[], attempt_counts integer[], results text[], durations double precision[], details text[]
) RETURNS TABLE (
    n integer, skipped boolean, lost boolean, repeated boolean, cancelled boolean,
    state text, attempts integer, result text, error text, label text, overdue boolean, shared_event uuid,
    shared_bytes bigint, emptied boolean
) LANGUAGE plpgsql :settings AS $$
DECLARE
    moment timestamptz := bikesched_now();
    count integer := cardinality(job_ids);
    fence record;
    locked_jobs uuid[];
    stored record;
    batch record;
BEGIN
    runs := bikesched_unfolded(runs, count);
    names := bikesched_unfolded(names, count);
    kinds := bikesched_unfolded(kinds, count);
    states := bikesched_unfolded(states, count);
    revisions := bikesched_unfolded(revisions, count);
    sequences := bikesched_unfolded(sequences, count);
    attempt_counts := bikesched_unfolded(attempt_counts, count);
    IF 1 <> ANY (revisions) THEN  -- otherwise all the steps are new
        locked_jobs := bikesched_skip_locked_steps(job_ids, names);
        IF 'due' = ANY (states) AND kinds && '{receive,any_event}' THEN
            locked_jobs := locked_jobs || bikesched_skip_locked_takes(job_ids, names);
        END IF;
    END IF;
    SELECT coalesce(array_agg(given.n) FILTER (WHERE job.id IS NULL), '{}') AS left_out,
           array_agg(given.n) FILTER (WHERE job.id IS NULL AND (
               SELECT j.node_id = node AND j.run = given.run FROM bikesched_jobs j WHERE j.id = given.job_id)) AS locked,
           coalesce(array_agg(given.n) FILTER (WHERE job.ending IS NOT NULL), '{}') AS cancelled,
           coalesce(array_agg(given.n) FILTER (WHERE job.blame > 0), '{}') AS blamed
    INTO fence
    FROM (SELECT unnest(job_ids) AS job_id, unnest(runs) AS run, generate_series(1, count) AS n) given
    LEFT JOIN LATERAL (
        SELECT j.id, j.blame, j.ending FROM bikesched_jobs j
        WHERE j.id = given.job_id AND j.node_id = node AND j.run = given.run
          AND (given.job_id = ANY (locked_jobs)) IS NOT TRUE FOR NO KEY UPDATE SKIP LOCKED
    ) job ON true;

    WITH written AS (
        INSERT INTO bikesched_steps AS s (
            job_id, name, kind, state, revision, sequence, attempts, started_at, ended_at, result, error, compensable,
            deadline, wake_at, since, events, topics, children, unknown_calls, own_fallback_key)
        SELECT g.job_id, g.name, g.kind, g.state, g.revision, g.sequence, g.attempts,
               bikesched_after(moment, -g.duration),
               CASE WHEN g.state NOT IN ('waiting', 'due') THEN moment END,
               CASE WHEN g.kind = 'now' THEN date_part('epoch', moment)::text ELSE g.result END,
               detail->'error', (detail->'compensable')::boolean,
               due.deadline, least(bikesched_after(moment, (detail->'pause')::float8), due.deadline),
               (detail->>'since')::timestamptz, detail->'events',
               CASE WHEN detail ? 'events' THEN bikesched_topics(detail->'events') END, detail->'children',
               detail->'unknown_calls', (detail->'own_fallback_key')::boolean
        FROM (SELECT generate_series(1, count) AS n, unnest(job_ids) AS job_id, unnest(names) AS name,
                     unnest(kinds) AS kind, unnest(states) AS state, unnest(revisions) AS revision,
                     unnest(sequences) AS sequence, unnest(attempt_counts) AS attempts, unnest(results) AS result,
                     unnest(durations) AS duration, unnest(details::jsonb[]) AS detail) g,
             LATERAL (SELECT coalesce((detail->>'until')::timestamptz,
                                      bikesched_after(moment, (detail->'timeout')::float8))) AS due (deadline)
        WHERE g.n <> ALL (fence.left_out)
        ON CONFLICT (job_id, name) DO UPDATE
        SET state = excluded.state, revision = excluded.revision, sequence = excluded.sequence,
            attempts = excluded.attempts, ended_at = excluded.ended_at,
            result = excluded.result, error = excluded.error,
            compensable = excluded.compensable, events = excluded.events, topics = excluded.topics,
            children = excluded.children, since = excluded.since, unknown_calls = excluded.unknown_calls,
            own_fallback_key = coalesce(s.own_fallback_key, excluded.own_fallback_key),
            -- A step that a manual retry has reset starts anew. A wait that a message has made due does not.
            started_at = CASE WHEN s.state = 'due' AND s.attempts = 0 AND bikesched_has_mailbox(s.events) IS NOT TRUE
                              THEN excluded.started_at ELSE s.started_at END,
            deadline = coalesce(s.deadline, excluded.deadline),  -- fixed when first reached
            wake_at = CASE WHEN excluded.state = 'waiting' THEN least(excluded.wake_at, s.deadline) END
        WHERE s.revision < excluded.revision
        RETURNING s.job_id, s.name
    )
    SELECT array_agg(job_id) AS job_ids, array_agg(name) AS names INTO stored FROM written;
    IF stored.names IS NOT NULL  -- a batch that is sent again stores nothing
       AND (1 < ANY (attempt_counts) OR 1 = ANY (attempt_counts) AND states && '{waiting,failed}')
    THEN
        PERFORM bikesched_record_attempts(job_ids, names, revisions, durations, moment);
    END IF;
    IF 'due' = ANY (states) AND kinds && '{receive,any_event}' THEN
        PERFORM bikesched_give_back(stored.job_ids, stored.names COLLATE "default");
    END IF;
    -- The common case: every step was stored as sent, and there is nothing to report.
    IF cardinality(stored.names) = count AND fence.cancelled || fence.blamed = '{}'
       AND 'waiting' <> ALL (states) AND 'now' <> ALL (kinds)
    THEN
        RETURN;
    END IF;

    SELECT array_agg(x.n) FILTER (WHERE NOT x.lost AND NOT x.fresh) AS repeated,
           array_agg(x.n) FILTER (WHERE x.lost OR NOT x.fresh OR x.n = ANY (fence.cancelled)
                                     OR x.state = 'waiting' OR x.kind = 'now') AS reported,
           array_agg(x.job_id) FILTER (WHERE x.fresh AND x.n = ANY (fence.blamed)) AS cleared,
           array_agg(x.job_id) FILTER (WHERE waits) AS waiting_jobs,
           array_agg(x.name) FILTER (WHERE waits) AS waiting_steps,
           array_agg(x.job_id) FILTER (WHERE receives) AS receiving_jobs,
           array_agg(x.name) FILTER (WHERE receives) AS receiving_steps
    INTO batch FROM (
        SELECT g.*, g.n = ANY (fence.left_out) AS lost,
               (g.job_id, g.name COLLATE "C") IN (SELECT unnest(stored.job_ids), unnest(stored.names)) AS fresh
        FROM (SELECT generate_series(1, count) AS n, unnest(job_ids) AS job_id, unnest(names) AS name,
                     unnest(kinds) AS kind, unnest(states) AS state, unnest(details) AS detail) g OFFSET 0) x,
    -- Do not settle a step that creates children yet: they are inserted later in this transaction.
    LATERAL (SELECT NOT x.lost AND x.state = 'waiting'
                    AND NOT (x.fresh AND x.kind IN ('call', 'map') AND x.detail::jsonb ? 'creates')) AS w (waits),
    LATERAL (SELECT CASE WHEN x.fresh AND x.state = 'waiting' AND x.kind IN ('receive', 'any_event')
                         THEN bikesched_has_mailbox(x.detail::jsonb->'events') END) AS r (receives);

    IF batch.cleared IS NOT NULL THEN
        UPDATE bikesched_jobs j SET blame = NULL WHERE j.id = ANY (batch.cleared);
    END IF;
    IF batch.receiving_jobs IS NOT NULL THEN
        PERFORM bikesched_take_messages(batch.receiving_jobs, batch.receiving_steps, moment);
    END IF;
    IF batch.waiting_jobs IS NOT NULL THEN
        PERFORM bikesched_settle(batch.waiting_jobs, batch.waiting_steps);
        INSERT INTO bikesched_waits
        SELECT unnest(s.topics), s.job_id, s.name
        FROM bikesched_waiting_steps(batch.waiting_jobs, batch.waiting_steps) s
        ON CONFLICT DO NOTHING;
    END IF;
    IF batch.reported IS NOT NULL THEN
        RETURN QUERY
        SELECT i, i = ANY (fence.locked), i = ANY (fence.left_out), coalesce(i = ANY (batch.repeated), false),
               i = ANY (fence.cancelled),
               s.state, s.attempts, s.result, s.error::text, s.label, s.deadline <= moment,
               bikesched_shared_event(s.state, s.result, s.event_id),
               bikesched_shared_bytes(s.state, s.result, s.event_id, s.children),
               CASE WHEN s.kind = 'receive' AND s.state = 'succeeded' THEN bikesched_is_empty(s.topics[1]) END
        FROM unnest(batch.reported) i
        LEFT JOIN LATERAL (SELECT * FROM bikesched_steps s
                           WHERE s.job_id = job_ids[i] AND s.name = names[i] OFFSET 0) s ON true;
    END IF;
END $$;

-- Since when the backend with that tag has been idle, in seconds of the epoch. 0 if it is gone, NULL if it is busy.
CREATE OR REPLACE FUNCTION bikesched_idle_since(tag text) RETURNS double precision LANGUAGE plpgsql :settings AS $$
DECLARE
    since double precision;
BEGIN
    SELECT CASE WHEN a.state LIKE 'idle%' THEN date_part('epoch', a.state_change) END
    INTO since FROM pg_stat_activity a WHERE a.application_name = tag;
    RETURN CASE WHEN FOUND THEN since ELSE 0 END;
END $$;

-- Records the order in which concurrent steps' outcomes reached the handler, so that a replay can repeat it.
-- `completions` is a JSON array of [job id, run, number, [step name, ...]]. Returns the jobs that it skipped as locked.
CREATE OR REPLACE FUNCTION bikesched_record_completion_order(node uuid, completions text)
RETURNS uuid[] LANGUAGE plpgsql :settings AS $$
DECLARE
    given record;
    skipped uuid[];
BEGIN
    SELECT array_agg((entry->>0)::uuid) AS job_ids, array_agg((entry->1)::integer) AS runs,
           array_agg((entry->2)::integer) AS numbers, array_agg(name) AS names
    INTO given
    FROM jsonb_array_elements(completions::jsonb) entry LEFT JOIN jsonb_array_elements_text(entry->3) name ON true;
    skipped := bikesched_skip_locked_jobs(given.job_ids) || bikesched_skip_locked_steps(given.job_ids, given.names);
    UPDATE bikesched_steps s SET wave = g.number
    FROM unnest(given.job_ids, given.runs, given.numbers, given.names) AS g (job_id, run, number, name)
    WHERE s.job_id = ANY (ARRAY[g.job_id]) AND s.name BETWEEN g.name AND g.name AND g.job_id <> ALL (skipped)
      AND (SELECT j.node_id = node AND j.run = g.run FROM bikesched_jobs j WHERE j.id = g.job_id);
    RETURN skipped;
END $$;

-- Returns the jobs that it skipped as locked.
CREATE OR REPLACE FUNCTION bikesched_report_progress(node uuid, job_ids uuid[], runs integer[], reports text[])
RETURNS uuid[] LANGUAGE plpgsql :settings AS $$
DECLARE
    skipped uuid[] := bikesched_skip_locked_jobs(job_ids);
BEGIN
    UPDATE bikesched_jobs j SET progress = latest.report
    FROM (SELECT DISTINCT ON (id) * FROM unnest(job_ids, runs, reports) WITH ORDINALITY AS given (id, run, report, n)
          ORDER BY id, n DESC) latest
    WHERE j.id = ANY (ARRAY[latest.id]) AND j.node_id = node AND j.run = latest.run AND latest.id <> ALL (skipped);
    RETURN skipped;
END $$;
