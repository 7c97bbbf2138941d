-- Restarting: a job goes on with a new payload and no steps.

-- The children that a job has started since its last restart.
CREATE OR REPLACE FUNCTION bikesched_current_children(parent uuid) RETURNS SETOF uuid LANGUAGE sql STABLE AS $$
    SELECT c.id FROM bikesched_jobs c WHERE c.parent_id = parent AND c.parent_step < 'bikesched:restarted:'
    UNION ALL
    SELECT c.id FROM bikesched_jobs c WHERE c.parent_id = parent AND c.parent_step >= 'bikesched:restarted;'
$$;

-- Whether a child is from before its parent's latest restart. The parent no longer needs it.
CREATE OR REPLACE FUNCTION bikesched_is_before_restart(parent_step text) RETURNS boolean
IMMUTABLE RETURN starts_with(parent_step, 'bikesched:restarted:');

-- A step that has a live attached child, which keeps the job from restarting. NULL if there is none.
CREATE OR REPLACE FUNCTION bikesched_step_with_live_child(job uuid, steps text[])
RETURNS text LANGUAGE plpgsql STABLE :settings AS $$
BEGIN
    RETURN (SELECT step FROM unnest(steps) step WHERE bikesched_has_children(job, step, '{live,held}') LIMIT 1);
END $$;

-- Locks the steps, streams and children of these jobs. Returns the jobs for which another transaction holds one of them.
CREATE OR REPLACE FUNCTION bikesched_skip_locked_restarts(ids uuid[]) RETURNS uuid[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT job FROM unnest(ids) job
        WHERE (SELECT count(*) FROM bikesched_steps s WHERE s.job_id = job)
              > (SELECT count(*) FROM (SELECT FROM bikesched_steps s WHERE s.job_id = job FOR UPDATE SKIP LOCKED) free)
           OR bikesched_stream_is_locked(job)
           OR bikesched_skip_locked_jobs(ARRAY(SELECT bikesched_current_children(job))) <> '{}');
END $$;

-- Restarts these locked jobs, whose runs are over. They keep their permits.
CREATE OR REPLACE FUNCTION bikesched_restart(ids uuid[], payloads text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    unused bytea[];
BEGIN
    DELETE FROM bikesched_events_taken_earlier t
    WHERE t.job_id = ANY (ids) AND (SELECT true FROM bikesched_events e WHERE e.id = t.event_id) IS NULL;
    WITH steps AS (
        DELETE FROM bikesched_steps s WHERE s.job_id = ANY (ids)
        RETURNING s.job_id, s.name, s.state, s.topics, s.event_id
    ), waits AS (
        DELETE FROM bikesched_waits w USING steps s
        WHERE s.state = 'waiting' AND s.topics IS NOT NULL AND w.topic = ANY (s.topics)
          AND w.job_id BETWEEN s.job_id AND s.job_id AND w.step = ANY (ARRAY[s.name])
    ), events AS (
        INSERT INTO bikesched_events_taken_earlier SELECT job_id, event_id FROM steps WHERE event_id IS NOT NULL
        ON CONFLICT DO NOTHING
    ), given_up AS (
        -- A job that waits for ever new keys must not come to hold them all. It keeps those that it used last.
        DELETE FROM bikesched_mailbox_holders h
        WHERE h.job_id = ANY (ids) AND NOT h.started
          AND (h.job_id, h.address) NOT IN (SELECT job_id, unnest(topics) FROM steps)
        RETURNING h.address
    )
    SELECT array_agg(address) INTO unused FROM given_up;
    IF unused IS NOT NULL THEN
        PERFORM bikesched_forget_cursors(unused), bikesched_add_to_inbox('successor', unused);
    END IF;
    PERFORM bikesched_restart_streams(
        job, (SELECT bikesched_after(bikesched_now(), -r.keep) FROM bikesched_retention() r WHERE r.only_names IS NULL))
    FROM unnest(ids) job WHERE EXISTS (SELECT FROM bikesched_streams s WHERE s.job_id = job);
    PERFORM bikesched_settle_doubts(ids, true);
    DELETE FROM bikesched_step_attempts a WHERE a.job_id = ANY (ids);
    DELETE FROM bikesched_retry_afters r WHERE r.job_id = ANY (ids);
    -- The names of the steps will be used again, for other children.
    UPDATE bikesched_jobs c
    SET parent_step = 'bikesched:restarted:' || c.parent_step, detached = true
    WHERE c.id = ANY (ARRAY(SELECT child FROM unnest(ids) parent, bikesched_current_children(parent) child));
    UPDATE bikesched_jobs j
    SET payload = given.payload, restarts = coalesce(j.restarts, 0) + 1, attempt = 1, error = NULL, blame = NULL,
        mark = '{}', mark_sequence = 0, mark_detail = NULL, changes_accepted = NULL, interrupted = false,
        at_risk = NULL, cut_short = NULL, ended_by = NULL, after_failure = NULL
    FROM unnest(ids, payloads) AS given (id, payload) WHERE j.id = ANY (ARRAY[given.id]);
    PERFORM bikesched_enqueue(ids, array_fill(bikesched_now(), ARRAY[cardinality(ids)]));
END $$;

CREATE OR REPLACE FUNCTION bikesched_count_restarts(ids uuid[]) RETURNS TABLE (id uuid, restarts integer)
LANGUAGE plpgsql STABLE :settings AS $$
BEGIN
    RETURN QUERY SELECT j.id, j.restarts FROM bikesched_jobs j WHERE j.id = ANY (ids) AND j.restarts > 0;
END $$;
