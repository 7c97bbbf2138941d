-- The mark, which says how far a job has come, and the jobs that are held because a replay no longer reaches it.

-- Moves each locked job's mark to the named step, as a retry does to the first step that it reopens.
CREATE OR REPLACE FUNCTION bikesched_move_marks(ids uuid[], steps text[]) RETURNS void LANGUAGE plpgsql :settings AS $$
BEGIN
    UPDATE bikesched_jobs j
    SET mark = ARRAY[given.step], changes_accepted = NULL, (mark_sequence, mark_detail) = (
        SELECT max(s.sequence), coalesce(j.mark_detail, '{}')::jsonb
            || jsonb_build_object('set_by', 'retry', 'optional_until', coalesce(max(s.sequence), 0))
        FROM bikesched_steps s WHERE s.job_id = j.id)
    FROM unnest(ids, steps) AS given (id, step) WHERE j.id = ANY (ARRAY[given.id]);
END $$;

-- Notes which steps keep their work or their key through this retry, although they may come after the new mark or
-- beside it. Those of an earlier retry stay on the list, since the job may have failed again before it came to them.
-- _run/mark_detail.py describes the lists.
CREATE OR REPLACE FUNCTION bikesched_note_kept_steps(ids uuid[], plan bikesched_retry_change[])
RETURNS void LANGUAGE plpgsql :settings AS $$
BEGIN
    WITH steps AS (
        SELECT j.id, s.name, s.sequence, p.action IN ('rerun', 'replace', 'recheck') AS reopened,
               x.stands AND (p.reason IS NOT NULL OR s.wave IS NOT NULL
                             OR s.name IN (SELECT jsonb_array_elements_text(j.earlier->'kept'))) AS kept,
               x.stands AND (
                   s.name IN (SELECT jsonb_array_elements_text(j.earlier->'required'))
                   OR s.name <> ALL (coalesce(j.after_failure, '{}')) AND (
                       s.wave IS NOT NULL
                       OR p.reason IN ('done_after_undone', 'cut_short_after_undone', 'interrupted'))) AS required
        FROM (SELECT j.id, j.after_failure, j.mark_detail::jsonb->'retried' AS earlier
              FROM bikesched_jobs j WHERE j.id = ANY (ids) OFFSET 0) j
        JOIN bikesched_steps s ON s.job_id = ANY (ARRAY[j.id]) AND NOT starts_with(s.name, 'bikesched:unwind:')
        LEFT JOIN unnest(plan) p ON p.job_id = s.job_id AND p.step = s.name
        CROSS JOIN LATERAL (
            SELECT s.kind IN ('step', 'transaction', 'call', 'spawn', 'map', 'send', 'publish')
               AND p.new_key IS NOT TRUE AND p.reason IS DISTINCT FROM 'from_step') AS x (stands)
    ), lists AS (
        SELECT id, jsonb_build_object(
            'kept', coalesce(jsonb_agg(name) FILTER (WHERE kept), '[]'),
            'required', coalesce(jsonb_agg(name) FILTER (WHERE required), '[]'),
            'reopened', coalesce(jsonb_agg(name) FILTER (WHERE reopened), '[]'),
            'until', max(sequence)) AS retried
        FROM steps GROUP BY id
    )
    UPDATE bikesched_jobs j
    SET mark_detail = coalesce(j.mark_detail, '{}')::jsonb || jsonb_build_object('retried', l.retried)
    FROM lists l WHERE j.id = ANY (ARRAY[l.id]);
END $$;

-- A step with catch_up=True is recorded before the mark, and must not count as the job's last step after a crash.
CREATE OR REPLACE FUNCTION bikesched_pin_mark(job uuid, run_number integer, steps text[])
RETURNS void LANGUAGE plpgsql :settings AS $$
BEGIN
    UPDATE bikesched_jobs j
    SET mark = steps, mark_sequence = 2147483647,
        mark_detail = CASE WHEN j.mark @> steps THEN j.mark_detail
            ELSE (coalesce(j.mark_detail, '{}')::jsonb - 'unfinished' || '{"set_by": "interruption"}')::text END
    WHERE j.id = job AND j.run = run_number AND j.node_id IS NOT NULL;
END $$;

-- Whether an earlier run may have begun a step without recording it. NULL if no run has said, as in version 1.
CREATE OR REPLACE FUNCTION bikesched_was_interrupted(job uuid) RETURNS TABLE (interrupted boolean)
LANGUAGE plpgsql STABLE :settings AS $$
BEGIN
    RETURN QUERY SELECT (SELECT coalesce(j.interrupted, nullif(j.crashes > 0, false)) FROM bikesched_jobs j WHERE j.id = job);
END $$;

-- Stores the literals and fingerprints of a node's handlers, and deletes those of nodes that are long gone.
CREATE OR REPLACE FUNCTION bikesched_store_literals(node uuid, by_handler text) RETURNS void
LANGUAGE plpgsql :settings AS $$
BEGIN
    DELETE FROM bikesched_literals WHERE ctid = ANY (ARRAY(
        SELECT l.ctid FROM bikesched_literals l
        WHERE l.at < clock_timestamp() - interval '1 hour'
          AND (SELECT true FROM bikesched_nodes n WHERE n.id = l.node_id) IS NULL
        ORDER BY l.node_id FOR UPDATE SKIP LOCKED));
    INSERT INTO bikesched_literals
    SELECT node, key, clock_timestamp(), value->'digests', value->>'fingerprint' FROM jsonb_each(by_handler::jsonb)
    ON CONFLICT DO NOTHING;
END $$;

-- A job's `at_risk` once its node has crashed under it. An earlier interruption stays if the job has not gone on since.
CREATE OR REPLACE FUNCTION bikesched_risk_after_crash(job uuid, job_name text, node uuid, at_risk text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    code jsonb := (SELECT l.digests FROM bikesched_literals l WHERE l.node_id = node AND l.name = job_name);
    last integer := (SELECT coalesce(max(s.sequence), 0) FROM bikesched_steps s
                     WHERE s.job_id = job AND s.kind NOT IN ('patch', 'defaults'));
BEGIN
    IF code IS NULL OR (at_risk::jsonb->'interrupted'->'sequence')::integer >= last THEN
        RETURN at_risk;
    END IF;
    RETURN coalesce(at_risk, '{}')::jsonb
        || jsonb_build_object('interrupted', jsonb_build_object('code', code, 'sequence', last));
END $$;

-- A job's `mark_detail` once its node has crashed or stopped. The job may be cancelled before it runs again, and a retry
-- by hand then needs to know its code. An earlier fingerprint stays, since this run may have been in the past.
CREATE OR REPLACE FUNCTION bikesched_with_code(mark_detail text, job_name text, node uuid) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT (jsonb_build_object('code', l.fingerprint) || coalesce(mark_detail, '{}')::jsonb)::text
                     FROM bikesched_literals l WHERE l.node_id = node AND l.name = job_name), mark_detail);
END $$;

-- Holds these locked jobs, until their next try. Their `awaiting` steps still take events meanwhile.
CREATE OR REPLACE FUNCTION bikesched_hold(ids uuid[]) RETURNS void LANGUAGE plpgsql :settings AS $$
DECLARE
    next_try timestamptz := bikesched_now() + interval '5 minutes';
    batch record;
BEGIN
    WITH held AS (
        UPDATE bikesched_jobs j SET state = 'waiting', node_id = NULL, run_at = next_try, wake_at = next_try,
                                    changed_in = pg_current_xact_id()
        WHERE j.id = ANY (ids) RETURNING j.id, j.awaiting, j.changes_accepted
    )
    SELECT array_agg(id) FILTER (WHERE awaiting <> '{}') AS to_match,
           array_agg(id) FILTER (WHERE changes_accepted) AS accepted_meanwhile
    INTO batch FROM held;
    PERFORM bikesched_add_to_inbox('job', NULL, batch.to_match), bikesched_replay_held(batch.accepted_meanwhile);
END $$;

-- Enqueues those of these locked jobs that are held.
CREATE OR REPLACE FUNCTION bikesched_replay_held(ids uuid[]) RETURNS void LANGUAGE plpgsql :settings AS $$
BEGIN
    PERFORM bikesched_enqueue(array_agg(j.id), array_agg(bikesched_now())) FROM bikesched_jobs j
    WHERE j.id = ANY (ids) AND num_nonnulls(j.divergence, j.awaiting) = 2;
END $$;

-- Makes the held jobs of these names due, since a node that has just started may bring a corrected handler.
CREATE OR REPLACE FUNCTION bikesched_try_held_jobs(names text[]) RETURNS void LANGUAGE plpgsql :settings AS $$
DECLARE
    moment timestamptz := bikesched_now();
BEGIN
    UPDATE bikesched_jobs j SET wake_at = moment, changed_in = pg_current_xact_id() WHERE j.id = ANY (ARRAY(
        SELECT j.id FROM bikesched_jobs j
        WHERE j.name = ANY (names) AND j.divergence IS NOT NULL AND j.awaiting IS NOT NULL
        FOR NO KEY UPDATE SKIP LOCKED));
    IF FOUND THEN
        PERFORM bikesched_notify_timer('timer', moment);
    END IF;
END $$;

-- Lets those of these locked jobs that are held, or are being tried again, run their new steps. Returns their ids.
CREATE OR REPLACE FUNCTION bikesched_accept_changes(ids uuid[]) RETURNS uuid[] LANGUAGE plpgsql :settings AS $$
DECLARE
    accepted uuid[];
BEGIN
    WITH changed AS (
        UPDATE bikesched_jobs j SET changes_accepted = true
        WHERE j.id = ANY (ids) AND j.divergence IS NOT NULL AND num_nonnulls(j.ended_at, j.ending, j.changes_accepted) = 0
        RETURNING j.id
    )
    SELECT coalesce(array_agg(id), '{}') INTO accepted FROM changed;
    PERFORM bikesched_replay_held(accepted);
    RETURN accepted;
END $$;

-- Every held job, for the overviews to count or list.
CREATE OR REPLACE FUNCTION bikesched_held_jobs() RETURNS SETOF bikesched_jobs LANGUAGE sql STABLE AS $$
    SELECT * FROM bikesched_jobs j WHERE j.divergence IS NOT NULL AND j.awaiting IS NOT NULL
$$;

CREATE OR REPLACE FUNCTION bikesched_count_held() RETURNS TABLE (name text, count bigint)
LANGUAGE plpgsql STABLE :settings AS $$
BEGIN
    RETURN QUERY SELECT j.name COLLATE "default", count(*) FROM bikesched_held_jobs() j GROUP BY j.name ORDER BY j.name;
END $$;

CREATE OR REPLACE FUNCTION bikesched_list_held(job_name text, wanted integer)
RETURNS TABLE (id uuid, name text, reference text, divergence text) LANGUAGE plpgsql STABLE :settings AS $$
BEGIN
    RETURN QUERY
    WITH RECURSIVE names (name) AS (
        SELECT coalesce(job_name COLLATE "C", (SELECT min(j.name) FROM bikesched_held_jobs() j))
        UNION ALL
        SELECT (SELECT min(j.name) FROM bikesched_held_jobs() j WHERE j.name > n.name) FROM names n
        WHERE n.name IS NOT NULL AND job_name IS NULL
    )
    SELECT j.id, j.name COLLATE "default", j.reference COLLATE "default", j.divergence
    FROM names n CROSS JOIN LATERAL (
        -- With a range and this order, the planner cannot choose to walk the primary key instead.
        SELECT j.id, j.name, j.reference, j.divergence FROM bikesched_held_jobs() j
        WHERE j.name BETWEEN n.name AND n.name ORDER BY j.name, j.id LIMIT wanted) j
    ORDER BY j.id LIMIT wanted;
END $$;

-- Those of these jobs that have recorded steps and whose handlers will run again, as bikesched_claim would return them.
CREATE OR REPLACE FUNCTION bikesched_replayable_jobs(ids uuid[]) RETURNS TABLE (
    id uuid, run integer, queue text, payload text, attempt integer, max_attempts integer, run_timeout double precision,
    reference text, group_key text, metadata text, occurrence text, fate text, at_risk text,
    created_at double precision, restarts integer
) LANGUAGE plpgsql STABLE :settings AS $$
BEGIN
    RETURN QUERY
    SELECT j.id, j.run + 1, j.queue COLLATE "default", j.payload, j.attempt, j.max_attempts, j.run_timeout,
           j.reference COLLATE "default", j.group_key, j.metadata, j.occurrence::text, NULL::text,
           CASE WHEN j.changes_accepted IS NOT TRUE THEN j.at_risk END, date_part('epoch', j.created_at), j.restarts
    FROM bikesched_jobs j
    WHERE j.id = ANY (ids) AND j.run > 0 AND num_nonnulls(j.ended_at, j.ending) = 0
      AND (j.at_risk IS NOT NULL OR (SELECT true FROM bikesched_steps s WHERE s.job_id = j.id LIMIT 1))
    ORDER BY j.id;
END $$;
