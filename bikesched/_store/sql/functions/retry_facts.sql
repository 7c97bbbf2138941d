-- What the records of a job's steps say about how it ended. retry_plan.sql makes its plans from these facts.

-- A text as Python's repr() quotes it, which is how a stored error names a step.
CREATE OR REPLACE FUNCTION bikesched_python_quoted(text text) RETURNS text
IMMUTABLE RETURN CASE
    WHEN strpos(text, '''') > 0 AND strpos(text, '"') = 0 THEN '"' || replace(text, E'\\', E'\\\\') || '"'
    ELSE '''' || replace(replace(text, E'\\', E'\\\\'), '''', E'\\''') || '''' END;

-- The steps whose failure or timeout ended a job. Version 1 did not store them, so they are read from its error, or
-- else from the traceback, which has the outermost exception last. A failure that may have been handled is left out.
CREATE OR REPLACE FUNCTION bikesched_ending_steps(job uuid) RETURNS text[] LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    ended record;
    deliberate boolean;
    last_recorded integer;
    last_completed integer;
BEGIN
    SELECT j.ended_by, j.ending, j.error INTO ended FROM bikesched_jobs j WHERE j.id = job;
    IF ended.ended_by IS NOT NULL OR ended.ending IS DISTINCT FROM 'failed' THEN
        RETURN coalesce(ended.ended_by, '{}');
    END IF;
    deliberate := ended.error->>'type' = 'PermanentError';
    SELECT max(s.sequence), coalesce(max(s.sequence) FILTER (WHERE s.state = 'succeeded'), 0)
    INTO last_recorded, last_completed
    FROM bikesched_steps s WHERE s.job_id = job AND NOT starts_with(s.name, 'bikesched:');
    RETURN ARRAY(
        SELECT s.name::text FROM bikesched_steps s,
        LATERAL (SELECT CASE
            WHEN s.state = 'timed_out' THEN 'WaitTimeout: wait ' || bikesched_python_quoted(s.name) || ' timed out'
            WHEN s.children IS NULL THEN 'StepFailed: step ' || bikesched_python_quoted(s.name) || ' failed: '
            ELSE ': job ' || (s.result::json->0->>1) || ' ' END) AS raised (phrase),
        LATERAL (SELECT strpos(bikesched_error_line(ended.error), phrase) BETWEEN 1 AND length('JobCancelled:'),
                        strpos(ended.error->>'traceback', phrase)) AS named (in_error, in_traceback_at)
        WHERE s.job_id = job AND s.state IN ('failed', 'timed_out') AND NOT starts_with(s.name, 'bikesched:unwind:')
          AND (in_error OR deliberate AND (in_traceback_at > 0 OR s.sequence = last_recorded)
               OR in_traceback_at > 0 AND s.sequence > last_completed)
        ORDER BY in_error DESC, in_traceback_at DESC LIMIT 1);
END $$;

CREATE OR REPLACE FUNCTION bikesched_was_undone(job uuid, step text) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT (SELECT s.state = 'succeeded' FROM bikesched_steps s
            WHERE s.job_id = job AND s.name = 'bikesched:unwind:undo:' || step) IS TRUE
$$;

-- Whether the unsuccessful children of a step, or theirs, may have left an effect that new children would repeat.
CREATE OR REPLACE FUNCTION bikesched_children_left_effects(parent uuid, step text)
RETURNS boolean LANGUAGE plpgsql STABLE :settings AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM bikesched_jobs c WHERE c.parent_id = parent AND c.parent_step = step AND c.cut_short
          AND bikesched_child_status(c.state, c.gate, c.detached) = 'unsuccessful'
    ) OR EXISTS (
        SELECT FROM bikesched_jobs c
        CROSS JOIN LATERAL (SELECT * FROM bikesched_steps s WHERE s.job_id = c.id OFFSET 0) s
        WHERE c.parent_id = parent AND c.parent_step = step
          AND bikesched_child_status(c.state, c.gate, c.detached) = 'unsuccessful'
          AND NOT starts_with(s.name, 'bikesched:') AND CASE
              WHEN s.kind IN ('call', 'spawn', 'map') THEN bikesched_children_left_effects(c.id, s.name)
                  OR bikesched_has_children(c.id, s.name, '{succeeded,detached}')
                     AND NOT bikesched_was_undone(c.id, s.name)
              WHEN s.kind IN ('step', 'transaction', 'send', 'publish') THEN NOT bikesched_was_undone(c.id, s.name)
                  AND (s.state = 'succeeded' OR s.error->>'type' = 'TimeoutError' OR s.unknown_calls IS NOT NULL) END);
END $$;

-- The facts about these jobs' steps that decide what a retry does with each. `handled` is a failure or timeout that the
-- handler caught, and `completed` a step whose work, or part of it, is done. `cut_short` is a call that may have had an
-- effect of which no result is recorded. `raised` is a failure that ended the job, even if it has been resolved since,
-- and `follows_failure` a step that the handler may have come to because of such a failure.
CREATE OR REPLACE FUNCTION bikesched_retry_facts(ids uuid[]) RETURNS TABLE (
    job_id uuid, name text, kind text, state text, sequence integer, generation integer, owner text, has_error boolean,
    ended_it boolean, handled boolean, undone boolean, completed boolean, unsuccessful boolean, to_undo boolean,
    unknown boolean, cut_short boolean, undo_unfinished boolean, raised boolean, follows_failure boolean
) LANGUAGE plpgsql STABLE :settings AS $$
BEGIN
    RETURN QUERY
    SELECT j.id, s.name COLLATE "default", s.kind, s.state, coalesce(s.first_sequence, s.sequence), s.generation,
           coalesce(s.children->>'step', s.name) COLLATE "default", s.error IS NOT NULL,
           x.ended_it AND (s.state, s.label) IS DISTINCT FROM ('succeeded', 'resolved'),
           s.state IN ('failed', 'timed_out') AND NOT x.ended_it,
           -- Nothing has used the result of a caught failure. One that could not be stored was undone on the spot.
           x.undone AND CASE WHEN x.starts_children THEN bikesched_has_children(j.id, s.name, '{succeeded}')
                             ELSE s.state <> 'failed' OR x.ended_it END
               OR misuse.ended_it AND s.kind IN ('step', 'transaction'),
           CASE WHEN s.kind = 'spawn' THEN s.state = 'succeeded' AND NOT x.unsuccessful
                ELSE s.state = 'succeeded'
                     OR x.starts_children AND bikesched_has_children(j.id, s.name, '{succeeded}') END,
           x.unsuccessful, (s.compensable IS TRUE OR calls.unknown IS TRUE) AND NOT x.undone, calls.unknown IS TRUE,
           -- A crash, or the timeout of an earlier attempt, is recorded only for the job as a whole.
           s.kind = 'step' AND s.state <> 'succeeded'
               AND coalesce(calls.unknown, s.error->>'type' IN ('TimeoutError', 'CutShort') OR j.cut_short, false),
           (SELECT undo.state <> 'succeeded' FROM bikesched_steps undo
            WHERE undo.job_id = j.id AND undo.name = 'bikesched:unwind:undo:' || s.name) IS TRUE
               AND (NOT x.starts_children OR bikesched_has_children(j.id, s.name, '{succeeded}')),
           -- Version 1 did not store which steps followed. Only those of concurrent branches have a completion order.
           x.ended_it, coalesce(s.name = ANY (j.after_failure), s.wave IS NULL)
    FROM (SELECT j.id, j.error - 'traceback' AS error, bikesched_ending_steps(j.id) AS ended_by, j.after_failure,
                 j.cut_short
          FROM bikesched_jobs j WHERE j.id = ANY (ids) OFFSET 0) j
    JOIN bikesched_steps s ON s.job_id = ANY (ARRAY[j.id])
    -- These errors fail the job even if the handler catches them.
    CROSS JOIN LATERAL (SELECT (
        s.state = 'failed' AND bikesched_is_same_misuse(j.error, s.name, s.error)) IS TRUE
    ) AS misuse (ended_it)
    CROSS JOIN LATERAL (
        SELECT s.name = ANY (j.ended_by) OR misuse.ended_it, bikesched_was_undone(j.id, s.name),
               s.kind IN ('call', 'spawn', 'map'),
               s.kind IN ('call', 'spawn', 'map') AND bikesched_has_children(j.id, s.name, '{unsuccessful}') OFFSET 0
    ) AS x (ended_it, undone, starts_children, unsuccessful)
    -- A timeout that version 1 stored counts too, since only the handler knows whether its step can be undone.
    CROSS JOIN LATERAL (
        SELECT CASE WHEN bikesched_unknown_calls(s) IS NOT NULL
                    THEN EXISTS (SELECT FROM bikesched_unsettled_calls(s)) END OFFSET 0
    ) AS calls (unknown)
    WHERE NOT starts_with(s.name, 'bikesched:unwind:') AND s.kind NOT IN ('failure_handler', 'patch', 'defaults')
      AND s.name <> 'bikesched:rewind';
END $$;
