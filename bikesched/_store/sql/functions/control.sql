-- What people do to jobs: cancel, watch and delete them, and pause their queues.

-- Cancels jobs. Returns the ids of those that had not yet ended, none of which can succeed any more.
CREATE OR REPLACE FUNCTION bikesched_cancel(ids uuid[], reason text, undo boolean)
RETURNS uuid[] LANGUAGE plpgsql :settings AS $$
DECLARE
    live uuid[];
    idle uuid[];
    running uuid[];
BEGIN
    IF coalesce(cardinality(ids), 0) = 0 THEN
        RETURN '{}';
    END IF;
    live := ARRAY(
        SELECT j.id FROM bikesched_jobs j WHERE j.id = ANY (ids) AND j.ended_at IS NULL
        ORDER BY j.id FOR NO KEY UPDATE);
    -- A job that is being undone back to a step will not go on from there: see bikesched_finish_rewinds.
    WITH stopped AS (
        UPDATE bikesched_steps s SET result = NULL
        WHERE s.job_id = ANY (live) AND s.name = 'bikesched:rewind' AND s.result IS NOT NULL RETURNING s.job_id
    )
    UPDATE bikesched_jobs j SET cancel_reason = reason WHERE j.id = ANY (ARRAY(TABLE stopped));
    IF NOT undo THEN
        PERFORM bikesched_stop_compensating(live);
    END IF;
    WITH marked AS (
        UPDATE bikesched_jobs j SET ending = 'cancelled', cancel_reason = reason, compensate = undo, start_by = NULL,
            -- An abandoned map admits no more children, so unwinding must not wait for that.
            gate = nullif(j.gate, 'map')
        WHERE j.id = ANY (live) AND j.ending IS NULL
        RETURNING j.id, j.node_id
    )
    SELECT array_agg(id) FILTER (WHERE node_id IS NULL), array_agg(id) FILTER (WHERE node_id IS NOT NULL)
    INTO idle, running FROM marked;
    -- A running job's node interrupts it, and whatever outcome the node then reports leads to the same abort.
    PERFORM bikesched_notify_cancel(j.id, j.run) FROM bikesched_jobs j WHERE j.id = ANY (running);
    PERFORM bikesched_abort(idle), bikesched_notify_lines(live);
    RETURN live;
END $$;

-- Returns the state and outcome of these jobs, and asks for a notification when each unfinished one ends. `watched` is
-- false if the job was locked and could not be marked, and the caller should then ask again soon. It should
-- ask again at once for a job whose outcome was `left_out`, to keep the answer small.
CREATE OR REPLACE FUNCTION bikesched_watch(ids uuid[])
RETURNS TABLE (id uuid, state text, result text, error text, cancel_reason text, watched boolean, left_out boolean)
LANGUAGE plpgsql :settings AS $$
BEGIN
    -- Losing the flag in a crash costs a waiter one poll, so the commit need not wait for the disk.
    PERFORM set_config('synchronous_commit', 'off', true);
    UPDATE bikesched_jobs j SET watched = true WHERE j.ctid = ANY (ARRAY(
        SELECT j.ctid FROM bikesched_jobs j WHERE j.id = ANY (ids) AND j.ended_at IS NULL AND j.watched IS NULL
        FOR NO KEY UPDATE SKIP LOCKED));
    RETURN QUERY
    SELECT j.id, j.state COLLATE "default", CASE WHEN j.fits THEN j.result END,
           CASE WHEN j.fits AND j.ended_at IS NOT NULL THEN j.error::text END,
           j.cancel_reason, j.watched IS TRUE, NOT j.fits
    FROM (
        SELECT j.id, j.state, j.result, j.error, j.ended_at, j.cancel_reason, j.watched,
               NOT bikesched_is_large(size)
               OR sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size < bikesched_batch_bytes() AS fits
        FROM bikesched_jobs j, coalesce(octet_length(j.result), 0) AS size WHERE j.id = ANY (ids)) j;
END $$;

-- Deletes the rows that belong to deleted jobs, and wakes whatever waited for those jobs. It is a trigger, so that this
-- also happens after a plain DELETE.
CREATE OR REPLACE FUNCTION bikesched_clean_up() RETURNS trigger LANGUAGE plpgsql :settings AS $$
DECLARE
    removed record;
BEGIN
    SELECT array_agg(id) FILTER (WHERE run > 0) AS started,
           array_agg(bikesched_digest(name, idempotency_key)) FILTER (WHERE idempotency_key IS NOT NULL) AS keys,
           array_agg(id) FILTER (WHERE unique_digest IS NOT NULL) AS with_unique_key,
           array_agg(id) FILTER (WHERE holds_mailbox) AS holders, array_agg(id) FILTER (WHERE restarts > 0) AS restarted,
           array_agg(id) FILTER (WHERE ended_at IS NULL AND run > 0) AS interrupted,
           array_agg(DISTINCT name) FILTER (WHERE node_id IS NOT NULL) AS running_names,
           bool_or(parent_id IS NOT NULL AND bikesched_is_worth_a_reference(result)) AS child_results,
           array_agg((id, watched, parent_id, parent_step, group_digest, unique_digest, recurrence_id)::bikesched_ties)
               FILTER (WHERE ended_at IS NULL AND stand_in IS NOT TRUE) AS live
    INTO removed FROM deleted;
    IF removed.child_results THEN
        PERFORM bikesched_keep_result(c.parent_id, c.id, c.run, c.result) FROM deleted c
        WHERE c.parent_id IS NOT NULL AND bikesched_is_worth_a_reference(c.result);
    END IF;
    WITH steps AS (
        DELETE FROM bikesched_steps s WHERE s.job_id = ANY (removed.started) RETURNING s.job_id, s.name, s.topics
    )
    DELETE FROM bikesched_waits w USING steps s
    WHERE s.topics IS NOT NULL AND w.topic = ANY (s.topics)
      AND w.job_id BETWEEN s.job_id AND s.job_id AND w.step = ANY (ARRAY[s.name]);
    DELETE FROM bikesched_idempotency_keys k WHERE k.digest = ANY (removed.keys)
      AND (SELECT true FROM bikesched_jobs j WHERE j.id = k.job_id) IS NULL;
    DELETE FROM bikesched_step_attempts a WHERE a.job_id = ANY (removed.started);
    DELETE FROM bikesched_retry_afters r WHERE r.job_id = ANY (removed.started);
    PERFORM bikesched_delete_streams(removed.started);
    DELETE FROM bikesched_idempotency_keys k WHERE k.merged AND k.job_id = ANY (removed.with_unique_key);
    DELETE FROM bikesched_actions a WHERE a.job_id = ANY (ARRAY(SELECT id FROM deleted));
    IF removed.holders IS NOT NULL THEN
        PERFORM bikesched_forget_holders(removed.holders);
    END IF;
    DELETE FROM bikesched_events_taken_earlier t WHERE t.job_id = ANY (removed.restarted);
    IF removed.live IS NOT NULL THEN
        PERFORM bikesched_wake_dependents(removed.live), bikesched_notify_capacity(removed.running_names),
                bikesched_add_to_inbox('orphans', NULL, removed.interrupted), bikesched_notify_lines(removed.interrupted);
        PERFORM bikesched_notify_cancel(j.id, j.run) FROM deleted j WHERE j.node_id IS NOT NULL;
    END IF;
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION bikesched_pause_queue(queue_name text, moment timestamptz, seconds double precision)
RETURNS void LANGUAGE plpgsql :settings AS $$
BEGIN
    PERFORM set_config('lock_timeout', '5ms', true);  -- if the pause's row is locked, the caller tries again
    INSERT INTO bikesched_paused_queues
    VALUES (queue_name, coalesce(moment, bikesched_after(bikesched_now(), seconds), 'infinity'))
    ON CONFLICT (queue) DO UPDATE SET until = excluded.until;
    PERFORM set_config('lock_timeout', '0', true);
    PERFORM bikesched_lock('claims');  -- waits for claims in progress, which have not seen this pause
    PERFORM bikesched_notify('poll');  -- this pause may end sooner than the one that it replaces
END $$;

CREATE OR REPLACE FUNCTION bikesched_resume_queue(queue_name text) RETURNS void LANGUAGE plpgsql :settings AS $$
BEGIN
    PERFORM set_config('lock_timeout', '5ms', true);
    DELETE FROM bikesched_paused_queues q WHERE q.queue = queue_name;
    PERFORM bikesched_notify('poll');
END $$;
