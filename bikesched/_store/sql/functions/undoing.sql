-- What a job that fails or is cancelled has to undo. _run/unwind/records.py names the steps that undoing adds.

-- The calls of a step, "function" and "fallback", that may have had an effect of which no result is recorded.
-- Version 1 did not store them. Its records show an attempt that never ended, or a last attempt that timed out. After a
-- timeout they do not tell whether the step can be undone, so `compensable` is NULL and only the handler knows.
CREATE OR REPLACE FUNCTION bikesched_unknown_calls(s bikesched_steps) RETURNS jsonb LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(s.unknown_calls, CASE
        WHEN s.kind <> 'step' OR s.state = 'succeeded' THEN NULL
        WHEN s.compensable AND s.state = 'due'
          OR s.compensable IS NULL AND s.error->>'type' = 'TimeoutError'
             AND s.error->>'message' LIKE 'step % passed its timeout of % s' THEN '["function"]'::jsonb END)
$$;

-- The unknown calls of a step that unwinding has neither found the result of nor aborted, each with the names of the
-- records that would do so.
CREATE OR REPLACE FUNCTION bikesched_unsettled_calls(s bikesched_steps)
RETURNS TABLE (call text, outcome_record text, undo_record text) LANGUAGE sql STABLE AS $$
    SELECT c.call, records.* FROM jsonb_array_elements_text(bikesched_unknown_calls(s)) WITH ORDINALITY AS c (call, n),
    LATERAL (SELECT 'bikesched:unwind:' || c.call || '-outcome:' || s.name,
                    'bikesched:unwind:undo' || CASE WHEN c.n > 1 OR s.state = 'succeeded' THEN '-' || c.call ELSE '' END
                    || ':' || s.name) AS records (outcome, undo)
    WHERE NOT EXISTS (SELECT FROM bikesched_steps r WHERE r.job_id = s.job_id AND r.state = 'succeeded'
                      AND r.name = ANY (ARRAY[records.outcome, records.undo]))
    ORDER BY c.n
$$;

-- Whether a step that can be undone may have had an effect that is neither known nor undone. For a timeout that version
-- 1 stored, this is true once unwinding has tried to find the outcome.
CREATE OR REPLACE FUNCTION bikesched_outcome_unknown(s bikesched_steps) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT bikesched_unknown_calls(s) IS NOT NULL AND EXISTS (
        SELECT FROM bikesched_unsettled_calls(s) c
        WHERE s.compensable
           OR EXISTS (SELECT FROM bikesched_steps r WHERE r.job_id = s.job_id AND r.name = c.outcome_record))
$$;

-- Takes an operator's word for an unknown outcome, in a job that is to be unwound again: the result of the step's first
-- unsettled call, or NULL if none of its calls had an effect. The step keeps its state, so that a replay of the handler
-- takes the same way as before. The caller holds the job's lock.
CREATE OR REPLACE FUNCTION bikesched_settle_unknown(job uuid, step text, given_result text)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    unsettled record;
BEGIN
    FOR unsettled IN
        SELECT c.* FROM bikesched_steps s, bikesched_unsettled_calls(s) c WHERE s.job_id = job AND s.name = step
    LOOP
        DELETE FROM bikesched_steps r
        WHERE r.job_id = job AND r.name = ANY (ARRAY[unsettled.outcome_record, unsettled.undo_record]);
        INSERT INTO bikesched_steps (
            job_id, name, kind, state, result, started_at, ended_at, revision, attempts, sequence)
        VALUES (job, unsettled.outcome_record, 'compensation', 'succeeded', given_result, bikesched_now(),
                bikesched_now(), 1, 0, (SELECT max(s.sequence) + 1 FROM bikesched_steps s WHERE s.job_id = job));
        EXIT WHEN given_result IS NOT NULL;
    END LOOP;
END $$;

-- For each of a job's steps, the first child that could not be undone. Detached children and those of its failure
-- handler are left out.
CREATE OR REPLACE FUNCTION bikesched_children_not_undone(parent uuid)
RETURNS TABLE (id uuid, step text) LANGUAGE plpgsql STABLE :settings AS $$
BEGIN
    RETURN QUERY
    SELECT DISTINCT ON (c.parent_step) c.id, c.parent_step COLLATE "default" FROM bikesched_jobs c
    WHERE c.parent_id = parent AND bikesched_child_status(c.state, c.gate, c.detached) = 'unsuccessful'
      AND c.state || '' = 'compensation_failed'  -- the concatenation keeps the planner off the index of states
      AND c.detached IS NOT TRUE AND NOT starts_with(c.parent_step, 'bikesched:unwind:')
    ORDER BY c.parent_step, c.position;
END $$;

-- Whether anything that the job should undo may stand.
CREATE OR REPLACE FUNCTION bikesched_has_undoing(job uuid) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
DECLARE
    found_steps record;
BEGIN
    SELECT bool_or(s.compensable OR bikesched_unknown_calls(s) IS NOT NULL) AS undoable,
           bool_or(s.kind IN ('call', 'spawn', 'map')) AS has_children
    INTO found_steps FROM bikesched_steps s WHERE s.job_id = job;
    IF found_steps.undoable OR found_steps.has_children IS NOT TRUE THEN
        RETURN found_steps.undoable IS TRUE;
    END IF;
    RETURN EXISTS (SELECT FROM bikesched_children_not_undone(job));
END $$;

-- Applies cancel(compensate=False) to jobs that have failed or been cancelled already, and to their children. It is the
-- way out of a step or a compensation that hangs and has no timeout. The caller holds the jobs' locks.
CREATE OR REPLACE FUNCTION bikesched_stop_compensating(ids uuid[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    stopped record;
BEGIN
    WITH marked AS (
        UPDATE bikesched_jobs j SET compensate = false WHERE j.id = ANY (ids) AND j.ending IS NOT NULL AND j.compensate
        RETURNING j.id, j.node_id
    )
    SELECT array_agg(id) FILTER (WHERE node_id IS NULL) AS idle,
           array_agg(id) FILTER (WHERE node_id IS NOT NULL) AS running
    INTO stopped FROM marked;
    PERFORM bikesched_notify_cancel(j.id, j.run) FROM bikesched_jobs j WHERE j.id = ANY (stopped.running);
    -- Only a node knows whether a job has a failure handler, so assume that each has one.
    PERFORM bikesched_add_to_inbox('orphans', NULL, stopped.running), bikesched_abort(stopped.idle, stopped.idle);
END $$;

-- Those of the jobs that exist and have not been cancelled with compensate=False.
CREATE OR REPLACE FUNCTION bikesched_compensating(ids uuid[])
RETURNS TABLE (id uuid) LANGUAGE plpgsql STABLE :settings AS $$
BEGIN
    RETURN QUERY SELECT j.id FROM bikesched_jobs j WHERE j.id = ANY (ids) AND j.compensate;
END $$;

CREATE OR REPLACE FUNCTION bikesched_succeeded_children(parent uuid, step text)
RETURNS TABLE (id uuid, child_position integer) LANGUAGE plpgsql STABLE :settings AS $$
BEGIN
    RETURN QUERY SELECT c.id, c.position FROM bikesched_jobs c
    WHERE c.parent_id = parent AND c.parent_step = step
      AND bikesched_child_status(c.state, c.gate, c.detached) = 'succeeded';
END $$;

-- The results of these jobs, in that order, until they make 8 MB.
CREATE OR REPLACE FUNCTION bikesched_first_results(ids uuid[])
RETURNS TABLE (id uuid, result text) LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    bytes bigint := 0;
BEGIN
    FOREACH id IN ARRAY ids LOOP
        result := (SELECT j.result FROM bikesched_jobs j WHERE j.id = bikesched_first_results.id);
        RETURN NEXT;
        bytes := bytes + coalesce(octet_length(result), 0);
        EXIT WHEN bytes >= 8 * 2 ^ 20;
    END LOOP;
END $$;
