-- What people do to jobs: cancel, retry, watch and delete them, and pause their queues.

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
    PERFORM bikesched_notify(E'cancel\n' || id) FROM unnest(running) id;
    PERFORM bikesched_abort(idle);
    RETURN live;
END $$;

-- Lets failed and cancelled jobs go on from where they stopped. Returns the ids for which it did.
CREATE OR REPLACE FUNCTION bikesched_retry(ids uuid[]) RETURNS uuid[] LANGUAGE plpgsql :settings AS $$
DECLARE
    retried uuid[];
    resumed uuid[];  -- the others only try their compensations again
    with_steps uuid[];
    blocked uuid[];
    notified_lanes integer;
BEGIN
    retried := bikesched_resume_occurrences(ARRAY(
        SELECT j.id FROM bikesched_jobs j WHERE j.id = ANY (ids) AND j.ended_at IS NOT NULL AND j.ending IS NOT NULL
        ORDER BY j.id FOR NO KEY UPDATE));
    IF cardinality(retried) = 0 THEN
        RETURN retried;
    END IF;
    WITH revived AS (
        UPDATE bikesched_jobs j
        SET ended_at = NULL, crashes = 0, start_by = NULL, run_at = bikesched_now(),
            error = CASE WHEN j.ending = 'failed' OR j.state = 'cancelled' THEN j.error END,
            gate = CASE WHEN j.unique_digest IS NOT NULL THEN 'unique' WHEN j.group_digest IS NOT NULL THEN 'group' END,
            -- Jobs that need no permit go straight to their lane, as writing each row twice would nearly double the
            -- cost.
            state = 'scheduled', lane = CASE WHEN j.unique_digest IS NULL AND j.group_digest IS NULL
                                             THEN bikesched_lane(j.name, j.queue, j.priority, j.begun, 0) END,
            (ending, cancel_reason, attempt, compensate) = (
                SELECT j.ending, j.cancel_reason, j.attempt, true WHERE j.state = 'compensation_failed'
                UNION ALL SELECT NULL, NULL, 1, true WHERE j.state <> 'compensation_failed')
        WHERE j.id = ANY (retried)
        RETURNING j.id, j.ending, j.lane, j.priority, j.run_at,
                  (SELECT true FROM bikesched_steps s WHERE s.job_id = j.id LIMIT 1) AS has_steps
    )
    SELECT array_agg(id) FILTER (WHERE has_steps), array_agg(id) FILTER (WHERE has_steps AND ending IS NULL),
           array_agg(id) FILTER (WHERE lane IS NULL),
           (SELECT count(notified) FROM (
                SELECT bikesched_notify_enqueued(lane, max(priority), min(run_at), NULL, NULL) AS notified
                FROM revived WHERE lane IS NOT NULL GROUP BY lane) lanes)
    INTO with_steps, resumed, blocked, notified_lanes FROM revived;
    PERFORM bikesched_enqueue(blocked);
    PERFORM bikesched_add_to_inbox('unique', ARRAY(
        SELECT j.unique_digest FROM bikesched_jobs j
        WHERE j.id = ANY (blocked) AND j.gate IS NOT DISTINCT FROM 'unique'));
    IF with_steps IS NOT NULL THEN
        UPDATE bikesched_steps s SET state = 'due', attempts = 0, ended_at = NULL
        WHERE s.job_id = ANY (with_steps) AND s.kind = 'compensation' AND s.state = 'failed';
        PERFORM bikesched_reset_steps(resumed);
    END IF;
    RETURN retried;
END $$;

-- Prepares retried jobs for their next run: makes their failed and compensated steps due again, and retries their
-- unsuccessful children.
CREATE OR REPLACE FUNCTION bikesched_reset_steps(ids uuid[]) RETURNS void LANGUAGE plpgsql :settings AS $$
DECLARE
    children uuid[];
    parents uuid[];
    steps text[];
BEGIN
    SELECT array_agg(c.id), array_agg(c.parent_id), array_agg(c.parent_step) INTO children, parents, steps
    FROM bikesched_jobs c
    WHERE c.parent_id = ANY (ids) AND bikesched_child_status(c.state, c.gate, c.detached) = 'unsuccessful'
      AND NOT starts_with(c.parent_step, 'bikesched:unwind:');

    -- The failure handler's own record stays, so that its next run can tell that it is not the first.
    UPDATE bikesched_steps s SET name = 'bikesched:earlier-failure-' || s.sequence
    WHERE s.job_id = ANY (ids) AND s.name = 'bikesched:unwind:on-failure';

    WITH unwinding AS (
        DELETE FROM bikesched_steps s WHERE s.job_id = ANY (ids) AND starts_with(s.name, 'bikesched:unwind:')
        RETURNING s.job_id, s.name, s.state
    )
    UPDATE bikesched_steps s
    SET state = 'due', attempts = 0, ended_at = NULL, result = NULL, error = NULL, compensable = NULL, deadline = NULL,
        wake_at = NULL, wave = NULL,
        -- A step between two attempts keeps its key: the last one may have had its effect.
        generation = s.generation + (s.state NOT IN ('waiting', 'due'))::integer
    WHERE s.job_id = ANY (ids) AND NOT starts_with(s.name, 'bikesched:unwind:') AND s.kind <> 'failure_handler' AND (
        s.state IN ('failed', 'timed_out')
        OR s.state IN ('waiting', 'due') AND s.error IS NOT NULL
        OR (s.job_id, 'bikesched:unwind:undo:' || s.name) IN (SELECT job_id, name FROM unwinding)
        OR (s.job_id, s.children->>'step') IN (SELECT unnest(parents), unnest(steps)));

    -- Drop any request to cancel the children that was made while the job was failing.
    DELETE FROM bikesched_inbox i WHERE i.kind = 'orphans' AND i.job_id = ANY (ids);
    IF children IS NOT NULL THEN
        PERFORM bikesched_retry(children);
        UPDATE bikesched_jobs c SET gate = 'map', lane = NULL
        WHERE c.id = ANY (children) AND c.ended_at IS NULL AND c.ending IS NULL
          AND (SELECT s.children ? 'parallelism' FROM bikesched_steps s
               WHERE s.job_id = c.parent_id AND s.name = c.parent_step);
        PERFORM bikesched_add_to_inbox('child', NULL, parents, steps);
    END IF;
END $$;

-- Returns the state and outcome of these jobs, and asks for a notification when each unfinished one ends. `watched` is
-- false if the job was locked and could not be marked, and the caller should then ask again soon.
CREATE OR REPLACE FUNCTION bikesched_watch(ids uuid[])
RETURNS TABLE (id uuid, state text, result text, error text, cancel_reason text, watched boolean)
LANGUAGE plpgsql :settings AS $$
BEGIN
    -- Losing the flag in a crash costs a waiter one poll, so the commit need not wait for the disk.
    PERFORM set_config('synchronous_commit', 'off', true);
    UPDATE bikesched_jobs j SET watched = true WHERE j.ctid = ANY (ARRAY(
        SELECT j.ctid FROM bikesched_jobs j WHERE j.id = ANY (ids) AND j.ended_at IS NULL AND j.watched IS NULL
        FOR NO KEY UPDATE SKIP LOCKED));
    RETURN QUERY
    SELECT j.id, j.state COLLATE "default", j.result, CASE WHEN j.ended_at IS NOT NULL THEN j.error::text END,
           j.cancel_reason, j.watched IS TRUE
    FROM bikesched_jobs j WHERE j.id = ANY (ids);
END $$;

-- Deletes the rows that belong to deleted jobs, and wakes whatever waited for those jobs. It is a trigger, so that this
-- also happens after a plain DELETE.
CREATE OR REPLACE FUNCTION bikesched_clean_up() RETURNS trigger LANGUAGE plpgsql :settings AS $$
DECLARE
    removed record;
BEGIN
    SELECT array_agg(id) FILTER (WHERE run > 0) AS started,
           array_agg(bikesched_digest(name, idempotency_key)) FILTER (WHERE idempotency_key IS NOT NULL) AS keys,
           array_agg(id) FILTER (WHERE ended_at IS NULL AND run > 0) AS interrupted,
           array_agg(DISTINCT name) FILTER (WHERE node_id IS NOT NULL) AS running_names,
           array_agg(id) FILTER (WHERE node_id IS NOT NULL) AS running,
           array_agg((id, watched, parent_id, parent_step, group_digest, unique_digest, recurrence_id)::bikesched_ties)
               FILTER (WHERE ended_at IS NULL AND stand_in IS NOT TRUE) AS live
    INTO removed FROM deleted;
    WITH steps AS (
        DELETE FROM bikesched_steps s WHERE s.job_id = ANY (removed.started) RETURNING s.job_id, s.name, s.topics
    )
    DELETE FROM bikesched_waits w USING steps s
    WHERE s.topics IS NOT NULL AND w.topic = ANY (s.topics)
      AND w.job_id BETWEEN s.job_id AND s.job_id AND w.step = ANY (ARRAY[s.name]);
    DELETE FROM bikesched_idempotency_keys k WHERE k.digest = ANY (removed.keys)
      AND (SELECT true FROM bikesched_jobs j WHERE j.id = k.job_id) IS NULL;
    DELETE FROM bikesched_actions a WHERE a.job_id = ANY (ARRAY(SELECT id FROM deleted));
    IF removed.live IS NOT NULL THEN
        PERFORM bikesched_wake_dependents(removed.live), bikesched_notify_capacity(removed.running_names),
                bikesched_add_to_inbox('orphans', NULL, removed.interrupted);
        PERFORM bikesched_notify(E'cancel\n' || id) FROM unnest(removed.running) id;
    END IF;
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION bikesched_pause_queue(queue_name text, moment timestamptz, seconds double precision)
RETURNS void LANGUAGE plpgsql :settings AS $$
BEGIN
    PERFORM bikesched_lock('claims');  -- waits for claims in progress, which have not seen this pause
    INSERT INTO bikesched_paused_queues
    VALUES (queue_name, coalesce(moment, bikesched_after(bikesched_now(), seconds), 'infinity'))
    ON CONFLICT (queue) DO UPDATE SET until = excluded.until;
    PERFORM bikesched_notify('poll');  -- this pause may end sooner than the one that it replaces
END $$;

CREATE OR REPLACE FUNCTION bikesched_resume_queue(queue_name text) RETURNS void LANGUAGE plpgsql :settings AS $$
BEGIN
    DELETE FROM bikesched_paused_queues q WHERE q.queue = queue_name;
    PERFORM bikesched_notify('poll');
END $$;
