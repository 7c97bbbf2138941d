-- Reading jobs and their steps. These are functions so that they carry the planner settings, and keep using indexes.

-- The stored steps that a replay needs, in the order in which they ended. With `small_only`, a job whose steps are
-- large gets one row with no name, and their size in `job_bytes`.
CREATE OR REPLACE FUNCTION bikesched_load_steps(ids uuid[], small_only boolean DEFAULT false) RETURNS TABLE (
    job_id uuid, name text, kind text, state text, revision integer, sequence integer, attempts integer,
    generation integer, result text, error text, label text, overdue boolean, compensable boolean,
    child_count integer, wave integer, unknown_calls text, own_fallback_key boolean, marked boolean, after_mark boolean,
    changes_accepted boolean, mark_detail text, shared_event uuid, shared_bytes bigint, job_bytes bigint
) LANGUAGE plpgsql :settings AS $$
BEGIN
    FOR job_id, job_bytes IN
        SELECT * FROM (
            SELECT s.job_id, sum(coalesce(octet_length(s.result), 0) + coalesce(pg_column_size(s.error), 0)
                                 + coalesce(bikesched_shared_bytes(s.state, s.result, s.event_id, s.children), 0)) AS size
            FROM bikesched_steps s WHERE s.job_id = ANY (ids) AND NOT starts_with(s.name, 'bikesched:kept:') GROUP BY 1) job
        WHERE small_only AND bikesched_is_large(job.size::bigint)
    LOOP
        RETURN NEXT;
        ids := array_remove(ids, job_id);
    END LOOP;
    RETURN QUERY
    SELECT s.job_id, s.name COLLATE "default", s.kind, s.state, s.revision, s.sequence, s.attempts,
           s.generation, s.result, s.error::text, s.label, s.deadline <= bikesched_now(), s.compensable,
           (s.children->'count')::integer, s.wave, bikesched_unknown_calls(s)::text, s.own_fallback_key,
           s.name = ANY (coalesce(j.mark, j.awaiting)),
           -- Until a run has stored a mark, go by whether the step was recorded since the job last became due.
           coalesce(s.sequence > j.mark_sequence,
                    j.awaiting IS NULL AND (j.crashes > 0 OR coalesce(s.ended_at, s.started_at) >= j.run_at), false),
           j.changes_accepted, j.mark_detail, bikesched_shared_event(s.state, s.result, s.event_id),
           bikesched_shared_bytes(s.state, s.result, s.event_id, s.children), NULL::bigint
    FROM bikesched_jobs j JOIN bikesched_steps s ON s.job_id = ANY (ARRAY[j.id])
    WHERE j.id = ANY (ids) AND NOT starts_with(s.name, 'bikesched:kept:') ORDER BY s.ended_at, s.sequence;
END $$;

-- A job as JobInfo has it. It takes an id, since passing the row would fetch its payload and result too.
CREATE OR REPLACE FUNCTION bikesched_job_json(job uuid, with_steps boolean)
RETURNS text LANGUAGE plpgsql STABLE :settings AS $$
BEGIN
    RETURN (SELECT json_build_object(
        'id', j.id, 'name', j.name, 'queue', j.queue, 'state', j.state, 'priority', j.priority, 'attempt', j.attempt,
        'error', j.error, 'cancel_reason', j.cancel_reason, 'compensating', j.ending IS NOT NULL AND j.ended_at IS NULL,
        'reference', j.reference, 'idempotency_key', j.idempotency_key, 'group', j.group_key, 'parent_id', j.parent_id,
        'recurrence_id', j.recurrence_id, 'created_at', bikesched_utc(j.created_at), 'run_at', bikesched_utc(j.run_at),
        'started_at', bikesched_utc(j.started_at), 'ended_at', bikesched_utc(j.ended_at),
        'progress', j.progress::json, 'metadata', coalesce(j.metadata, '{}'), 'restarts', coalesce(j.restarts, 0),
        'steps', ARRAY(
            SELECT json_build_object(
                'name', s.name, 'kind', s.kind, 'state', s.state, 'attempts', s.attempts, 'error', s.error,
                'started_at', bikesched_utc(s.started_at), 'ended_at', bikesched_utc(s.ended_at),
                'wake_at', bikesched_utc(s.wake_at), 'compensable', s.compensable IS TRUE,
                -- An attempt is recorded as unknown before it begins, which means nothing while it runs.
                'outcome_unknown', (s.state <> 'due' OR j.node_id IS NULL)
                    -- This test is inlined, and spares most steps the call, which costs more than all the rest.
                    AND bikesched_unknown_calls(s) IS NOT NULL AND bikesched_outcome_unknown(s),
                'events', ARRAY(SELECT e - 0 FROM jsonb_array_elements(s.events) e WHERE e->3 IS NULL),
                'mailboxes', ARRAY(SELECT e - 3 - 0 FROM jsonb_array_elements(s.events) e WHERE e->3 IS NOT NULL),
                'interrupted', (s.state = 'due' AND s.error->>'type' = 'CutShort') IS TRUE)
            FROM bikesched_steps s WHERE s.job_id = j.id AND with_steps ORDER BY s.sequence))
        FROM bikesched_jobs j WHERE j.id = job);
END $$;

CREATE OR REPLACE FUNCTION bikesched_utc(moment timestamptz) RETURNS text
STABLE RETURN to_char(moment AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"');

CREATE OR REPLACE FUNCTION bikesched_describe(ids uuid[])
RETURNS TABLE (id uuid, info text) LANGUAGE plpgsql STABLE :settings AS $$
BEGIN
    RETURN QUERY SELECT j.id, bikesched_job_json(j.id, true) FROM bikesched_jobs j WHERE j.id = ANY (ids);
END $$;
