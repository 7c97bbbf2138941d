-- What operators do to jobs in bulk, and the record of who did it.

-- Whether a job is scheduled for later.
CREATE OR REPLACE FUNCTION bikesched_is_delayed(j bikesched_jobs, moment timestamptz) RETURNS boolean
IMMUTABLE RETURN num_nonnulls(j.ended_at, j.node_id, j.awaiting) = 0 AND j.run_at > moment;

-- Those of a job's `awaiting` steps that only wait for time to pass: sleeps, and pauses before a next try.
CREATE OR REPLACE FUNCTION bikesched_pausing_steps(job uuid, awaiting text[]) RETURNS text[]
LANGUAGE plpgsql STABLE STRICT :settings AS $$
BEGIN
    RETURN (SELECT array_agg(s.name) FROM bikesched_steps s WHERE s.job_id = job AND s.name = ANY (awaiting)
              AND s.state = 'waiting' AND s.kind NOT IN ('event', 'any_event', 'receive') AND s.children IS NULL);
END $$;

-- Whether an action that began then applies to a job in one of its states. A job that has ended since is not retried,
-- as it was retried meanwhile. Nor is one deleted whose compensation has failed since, which nobody has seen.
CREATE OR REPLACE FUNCTION bikesched_would_change(j bikesched_jobs, verb text, began timestamptz, undo boolean)
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT CASE verb
        WHEN 'retry' THEN j.ended_at <= began
        WHEN 'cancel' THEN j.ending IS NULL OR j.compensate AND NOT undo OR bikesched_is_rewinding(j.id)
        WHEN 'run_now' THEN bikesched_is_delayed(j, began) OR bikesched_pausing_steps(j.id, j.awaiting) IS NOT NULL
        WHEN 'delete' THEN j.state <> 'compensation_failed' OR j.ended_at <= began
        WHEN 'accept_changes'
        THEN j.divergence IS NOT NULL AND num_nonnulls(j.ended_at, j.ending, j.changes_accepted) = 0 END
$$;

-- Makes these locked jobs due, and ends their sleeps and the pauses before a step's next try. A wait for an event or
-- for children is left alone, as ending it would be a timeout. Returns the ids for which that changed anything.
CREATE OR REPLACE FUNCTION bikesched_run_now(ids uuid[]) RETURNS uuid[] LANGUAGE plpgsql :settings AS $$
DECLARE
    moment timestamptz := bikesched_now();
    delayed uuid[] := ARRAY(
        SELECT j.id FROM bikesched_jobs j WHERE j.id = ANY (ids) AND bikesched_is_delayed(j, moment));
    paused uuid[];
BEGIN
    PERFORM bikesched_enqueue(delayed, array_fill(moment, ARRAY[cardinality(delayed)]));
    WITH shortened AS (
        UPDATE bikesched_steps s SET wake_at = moment FROM bikesched_jobs j
        WHERE j.id = ANY (ids) AND s.job_id = ANY (ARRAY[j.id])
          AND s.name = ANY (bikesched_pausing_steps(j.id, j.awaiting))
        RETURNING s.job_id
    )
    SELECT array_agg(DISTINCT job_id) INTO paused FROM shortened;
    PERFORM bikesched_wake(paused);
    RETURN delayed || paused;
END $$;

-- The id under which a call's retries of children are recorded in their histories.
CREATE OR REPLACE FUNCTION bikesched_call_for_children(call uuid) RETURNS uuid
IMMUTABLE RETURN encode(substr(sha256(uuid_send(call)), 1, 16), 'hex')::uuid;

-- Adds to the history of each child that has gone on with one of these jobs, which were retried since that moment.
CREATE OR REPLACE FUNCTION bikesched_record_retried_children(ids uuid[], call uuid, who text, since timestamptz)
RETURNS void LANGUAGE plpgsql :settings AS $$
DECLARE
    until timestamptz := bikesched_now();
    parents uuid[] := ids;
BEGIN
    WHILE parents <> '{}' LOOP
        parents := ARRAY(
            SELECT c.id FROM bikesched_jobs c
            WHERE c.parent_id = ANY (parents) AND (c.ended_at IS NULL AND c.run_at BETWEEN since AND until) IS TRUE
            EXCEPT SELECT unnest(ids));
        INSERT INTO bikesched_actions
        SELECT unnest(parents), bikesched_call_for_children(call), since, 'retry', who, 'its parent was retried'
        ON CONFLICT DO NOTHING;
    END LOOP;
END $$;

-- Applies an action to one batch of an operator's call, which started at `began`. It does not wait for locks: jobs that
-- other transactions have locked are returned as `busy`. The filter is checked again under the lock, and `described` is
-- what the audit list says of it. `done` is how many jobs the call has changed in all, also if it was sent twice.
CREATE OR REPLACE FUNCTION bikesched_act(
    verb text, filter text, described text, ids uuid[], call uuid, who text, began timestamptz, why text, undo boolean,
    retry_options text, OUT done bigint, OUT refused integer, OUT busy uuid[], OUT unwinding uuid[], OUT spared uuid[]
) LANGUAGE plpgsql :settings SET lock_timeout = '20ms' AS $$
DECLARE
    f bikesched_filter := jsonb_populate_record(NULL::bikesched_filter, filter::jsonb);
    moment timestamptz := bikesched_now();
    locked uuid[];
    chosen uuid[];
    changed uuid[];
    job_name text;
BEGIN
    unwinding := '{}';
    spared := '{}';
    refused := 0;
    locked := ARRAY(SELECT j.id FROM bikesched_jobs j WHERE j.id = ANY (ids) FOR UPDATE SKIP LOCKED);
    busy := ARRAY(SELECT j.id FROM bikesched_jobs j
                  WHERE j.id = ANY (ARRAY(SELECT unnest(ids) EXCEPT SELECT unnest(locked))));
    chosen := ARRAY(
        SELECT j.id FROM bikesched_jobs j
        WHERE j.id = ANY (locked) AND bikesched_matches(j, f) AND bikesched_would_change(j, verb, began, undo)
        EXCEPT SELECT a.job_id FROM bikesched_actions a WHERE a.job_id = ANY (locked) AND (a.call_id = call) IS TRUE);
    IF verb = 'delete' THEN
        spared := bikesched_needed_children(chosen);
        chosen := ARRAY(SELECT unnest(chosen) EXCEPT SELECT unnest(spared));
    END IF;
    job_name := (SELECT min(j.name) FROM bikesched_jobs j WHERE j.id = ANY (chosen) HAVING min(j.name) = max(j.name));

    changed := CASE verb WHEN 'retry' THEN bikesched_retry(chosen, retry_options::jsonb)
                         WHEN 'run_now' THEN bikesched_run_now(chosen)
                         WHEN 'accept_changes' THEN bikesched_accept_changes(chosen)
                         ELSE bikesched_cancel(chosen, why, undo) END;
    INSERT INTO bikesched_actions SELECT unnest(changed), call, moment, verb, who, why;
    IF verb = 'retry' THEN
        PERFORM bikesched_record_retried_children(changed, call, who, moment);
        refused := (SELECT count(*) FROM bikesched_jobs j WHERE j.id = ANY (chosen) AND j.ended_at IS NOT NULL);
        -- Count the children that went on with their parents in an earlier batch.
        WITH counted AS (
            UPDATE bikesched_actions a SET call_id = call
            WHERE a.job_id = ANY (ARRAY(SELECT unnest(locked) EXCEPT SELECT unnest(changed)))
              AND (a.call_id = bikesched_call_for_children(call)) IS TRUE
            RETURNING a.job_id
        )
        SELECT changed || ARRAY(TABLE counted) INTO changed;
    ELSIF verb = 'delete' THEN
        SELECT * INTO changed, unwinding FROM bikesched_delete_or_mark(chosen, locked, call);
    END IF;
    done := bikesched_record_jobs_action(call, who, verb, job_name, described, why, cardinality(changed),
                                         CASE verb WHEN 'delete' THEN chosen ELSE changed END);
EXCEPTION WHEN lock_not_available THEN  -- on a child, a recurrence or the audit entry
    done := 0;
    refused := 0;
    busy := ids;
    unwinding := '{}';
    spared := '{}';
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
