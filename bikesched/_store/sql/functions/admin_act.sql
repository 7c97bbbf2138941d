-- What operators do to jobs in bulk, and the record of who did it.

-- Makes these locked jobs due, and ends their sleeps and the pauses before a step's next try. A wait for an event or
-- for children is left alone, as ending it would be a timeout. Returns the ids for which that changed anything.
CREATE OR REPLACE FUNCTION bikesched_run_now(ids uuid[]) RETURNS uuid[] LANGUAGE plpgsql :settings AS $$
DECLARE
    moment timestamptz := bikesched_now();
    delayed uuid[] := ARRAY(
        SELECT j.id FROM bikesched_jobs j
        WHERE j.id = ANY (ids) AND num_nonnulls(j.ended_at, j.node_id, j.awaiting) = 0 AND j.run_at > moment);
    paused uuid[];
BEGIN
    PERFORM bikesched_enqueue(delayed, array_fill(moment, ARRAY[cardinality(delayed)]));
    WITH shortened AS (
        UPDATE bikesched_steps s SET wake_at = moment FROM bikesched_jobs j
        WHERE j.id = ANY (ids) AND s.job_id = ANY (ARRAY[j.id]) AND s.name = ANY (j.awaiting)
          AND s.state = 'waiting' AND s.kind NOT IN ('event', 'any_event') AND s.children IS NULL
        RETURNING s.job_id
    )
    SELECT array_agg(DISTINCT job_id) INTO paused FROM shortened;
    PERFORM bikesched_wake(paused);
    RETURN delayed || paused;
END $$;

-- Deletes those of these locked jobs that have ended. Of the rest, it returns the jobs that are still `unwinding`, and
-- the children that were `spared` because their parent needs them.
CREATE OR REPLACE FUNCTION bikesched_delete_ended(
    ids uuid[], began timestamptz, spare_children boolean, OUT deleted integer, OUT unwinding uuid[], OUT spared uuid[]
) LANGUAGE plpgsql :settings AS $$
BEGIN
    WITH classified AS (
        SELECT j.id, j.ended_at IS NULL AS live,
               -- As in retention: a parent needs its children for as long as it can run, or be retried.
               (SELECT p.state <> 'succeeded' FROM bikesched_jobs p
                WHERE p.id = j.parent_id AND spare_children AND j.ended_at <= began) IS TRUE AS needed
        FROM bikesched_jobs j
        -- Keep a job whose compensation failed after the call began, since the operator has not seen that failure.
        WHERE j.id = ANY (ids) AND (j.state = 'compensation_failed' AND j.ended_at > began) IS NOT TRUE
    ), removed AS (
        DELETE FROM bikesched_jobs j WHERE j.id = ANY (ARRAY(SELECT id FROM classified WHERE NOT live AND NOT needed))
        RETURNING 1
    )
    SELECT (SELECT count(*) FROM removed),
           ARRAY(SELECT id FROM classified WHERE live), ARRAY(SELECT id FROM classified WHERE needed)
    INTO deleted, unwinding, spared;
END $$;

-- Applies an action to one batch of an operator's call, which started at `began`. It does not wait for locks: jobs that
-- other transactions have locked are returned as `busy`. The filter is checked again under the lock. `named` means that
-- the caller chose the jobs by id.
CREATE OR REPLACE FUNCTION bikesched_act(
    verb text, filter text, ids uuid[], named boolean, call uuid, began timestamptz, who text, why text, undo boolean,
    retry_options text, OUT done integer, OUT refused integer, OUT busy uuid[], OUT unwinding uuid[], OUT spared uuid[]
) LANGUAGE plpgsql :settings SET lock_timeout = '20ms' AS $$
DECLARE
    f bikesched_filter := jsonb_populate_record(NULL::bikesched_filter, filter::jsonb);
    moment timestamptz := bikesched_now();
    locked uuid[];
    already_done uuid[];
    chosen uuid[];
    changed uuid[];
BEGIN
    unwinding := '{}';
    spared := '{}';
    refused := 0;
    locked := ARRAY(SELECT j.id FROM bikesched_jobs j WHERE j.id = ANY (ids) FOR UPDATE SKIP LOCKED);
    busy := ARRAY(SELECT j.id FROM bikesched_jobs j
                  WHERE j.id = ANY (ARRAY(SELECT unnest(ids) EXCEPT SELECT unnest(locked))));
    already_done := ARRAY(SELECT a.job_id FROM bikesched_actions a
                     WHERE a.job_id = ANY (locked) AND (a.call_id = call) IS TRUE);
    chosen := ARRAY(
        SELECT j.id FROM bikesched_jobs j WHERE j.id = ANY (locked) AND bikesched_matches(j, f)
          AND CASE verb WHEN 'retry' THEN j.ended_at <= began  -- not if it was retried with its parent meanwhile
                        WHEN 'cancel' THEN j.ending IS NULL OR j.compensate AND NOT undo OR bikesched_is_rewinding(j.id)
                        ELSE true END
        EXCEPT SELECT unnest(already_done));

    changed := CASE verb WHEN 'retry' THEN bikesched_retry(chosen, retry_options::jsonb)
                         WHEN 'accept_changes' THEN bikesched_accept_changes(chosen)
                         WHEN 'run_now' THEN bikesched_run_now(chosen) ELSE bikesched_cancel(chosen, why, undo) END;
    INSERT INTO bikesched_actions SELECT unnest(changed), call, moment, verb, who, why;
    IF verb = 'delete' THEN
        SELECT * INTO done, unwinding, spared FROM bikesched_delete_ended(chosen || already_done, began, NOT named);
    ELSE
        done := cardinality(changed || already_done);
        refused := CASE verb WHEN 'retry' THEN (
            SELECT count(*) FROM bikesched_jobs j WHERE j.id = ANY (chosen) AND j.ended_at IS NOT NULL) ELSE 0 END;
    END IF;
EXCEPTION WHEN lock_not_available THEN  -- on a child or a recurrence
    done := 0;
    busy := ids;
END $$;

-- A job's changes of state and the operators' actions on it, oldest first.
CREATE OR REPLACE FUNCTION bikesched_job_history(job uuid) RETURNS TABLE (
    at timestamptz, state text, attempt integer, node text, error text, action text, actor text, reason text
) LANGUAGE plpgsql STABLE :settings AS $$
BEGIN
    RETURN QUERY
    SELECT e.at, e.state, e.attempt, e.node, e.error, e.action, e.actor, e.reason FROM (
        SELECT h.id, h.at, h.state, h.attempt, h.error::text, NULL AS action, NULL AS actor, NULL AS reason,
               coalesce((SELECT n.name FROM bikesched_nodes n WHERE n.id = h.node_id), h.node_id::text) AS node
        FROM bikesched_history h WHERE h.job_id = job
        UNION ALL
        SELECT 0, a.at, NULL, NULL, NULL, a.action, a.actor, a.reason, NULL
        FROM bikesched_actions a WHERE a.job_id = job
    ) e ORDER BY e.at, e.id;
END $$;
