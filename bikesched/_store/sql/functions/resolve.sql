-- Resolving a step. bikesched_retry_job, in retry.sql, does this before the retry that follows.

-- Takes an operator's word for a step of a locked job: its result, or with NULL that it had no effect. `undoable` is
-- whether the step has a compensation, or NULL if the caller cannot tell. Returns why it refuses, or NULL.
CREATE OR REPLACE FUNCTION bikesched_resolve_step(job uuid, step text, given_result text, undoable boolean)
RETURNS text LANGUAGE plpgsql :settings AS $$
DECLARE
    job_state text := (SELECT j.state FROM bikesched_jobs j WHERE j.id = job);
    recorded bikesched_steps := (SELECT s FROM bikesched_steps s WHERE s.job_id = job AND s.name = step);
    facts record;
    corrected boolean := recorded.state = 'succeeded' AND recorded.label = 'resolved' AND given_result IS NOT NULL;
BEGIN
    SELECT * INTO facts FROM bikesched_retry_facts(ARRAY[job]) f WHERE f.name = step;
    IF job_state = 'succeeded' THEN
        RETURN 'succeeded';
    ELSIF job_state = ANY (:live_states::text[]) THEN
        RETURN 'live';
    ELSIF NOT FOUND THEN
        RETURN 'no_such_step';
    ELSIF job_state = 'compensation_failed' AND facts.unknown THEN
        PERFORM bikesched_settle_unknown(job, step, given_result);
    ELSIF (job_state = 'compensation_failed' OR facts.undo_unfinished) AND given_result IS NULL THEN
        UPDATE bikesched_steps s SET state = 'succeeded', error = NULL
        WHERE s.job_id = job AND s.state <> 'succeeded' AND s.name = ANY (ARRAY(
            SELECT 'bikesched:unwind:' || undo || ':' || step
            FROM unnest('{undo,undo-function,undo-fallback}'::text[]) undo));
        RETURN CASE WHEN NOT FOUND THEN 'nothing_to_undo' END;
    ELSIF recorded.kind NOT IN ('step', 'transaction', 'poll') THEN
        RETURN 'not_a_function';
    ELSIF facts.undone THEN
        RETURN 'was_undone';
    ELSIF corrected THEN
        UPDATE bikesched_steps s SET result = given_result WHERE s.job_id = job AND s.name = step;
    ELSIF job_state = 'compensation_failed' THEN
        -- A result that an operator gave for an unknown outcome may be corrected until it has been undone.
        UPDATE bikesched_steps s SET result = given_result
        WHERE s.job_id = job AND s.name = 'bikesched:unwind:function-outcome:' || step AND s.attempts = 0
          AND s.state = 'succeeded' AND s.result IS NOT NULL;
        RETURN CASE WHEN NOT FOUND THEN 'not_unknown' END;
    ELSIF facts.completed THEN
        RETURN 'has_result';
    ELSIF facts.handled THEN
        RETURN 'handled';
    ELSIF given_result IS NULL THEN
        UPDATE bikesched_steps s SET unknown_calls = NULL, compensable = false WHERE s.job_id = job AND s.name = step;
    ELSE
        -- If the handler came to this step after other failures, such as a declined card, those now count as handled.
        UPDATE bikesched_jobs j SET ended_by = ARRAY(
            SELECT f.name FROM bikesched_retry_facts(ARRAY[job]) f
            WHERE f.raised AND NOT (facts.follows_failure AND f.sequence < facts.sequence))
        WHERE j.id = job;
        UPDATE bikesched_steps s
        SET state = 'succeeded', result = given_result, error = NULL, ended_at = bikesched_now(), wake_at = NULL,
            wave = NULL, unknown_calls = NULL, label = 'resolved', compensable = coalesce(undoable, s.kind <> 'poll')
        WHERE s.job_id = job AND s.name = step;
        PERFORM bikesched_move_marks(ARRAY[job], ARRAY[step]);
    END IF;
    RETURN NULL;
END $$;
