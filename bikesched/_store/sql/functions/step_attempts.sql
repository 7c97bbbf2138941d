-- Keeping the attempts of steps that their one row in bikesched_steps would forget. A step that succeeds at once adds
-- nothing here.

-- Records the attempts that ended at `moment` after `durations`, if they failed or followed one that did. Of a step
-- that goes on failing, the first hundred are kept.
CREATE OR REPLACE FUNCTION bikesched_record_attempts(
    job_ids uuid[], names text[], revisions integer[], durations double precision[], moment timestamptz
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO bikesched_step_attempts (job_id, step, kind, attempt, state, started_at, ended_at, error)
    SELECT s.job_id, s.name, s.kind, s.attempts, CASE s.state WHEN 'waiting' THEN 'failed' ELSE s.state END,
           bikesched_after(moment, -coalesce(given.duration, 0)), moment, s.error - 'traceback'
    FROM unnest(job_ids, names, revisions, durations) AS given (job_id, name, revision, duration) CROSS JOIN LATERAL (
        SELECT * FROM bikesched_steps s WHERE s.job_id = given.job_id AND s.name = given.name OFFSET 0) s
    WHERE s.revision = given.revision AND s.attempts BETWEEN 1 AND 100 AND s.state <> 'due' AND s.children IS NULL
      AND (s.error IS NOT NULL OR s.attempts > 1 AND s.kind <> 'poll')
      AND given.duration IS DISTINCT FROM 0  -- a step that waits for a limit has ended no attempt
    ON CONFLICT DO NOTHING;
END $$;

-- Records these jobs' steps as they are, before a manual retry resets or deletes some of them.
CREATE OR REPLACE FUNCTION bikesched_keep_attempts(ids uuid[]) RETURNS void LANGUAGE plpgsql :settings AS $$
BEGIN
    INSERT INTO bikesched_step_attempts (job_id, step, kind, attempt, state, started_at, ended_at, error)
    SELECT job, a.step, a.kind, a.attempt, a.state, a.started_at, a.ended_at, a.error::jsonb
    FROM unnest(ids) job, bikesched_list_attempts(job) a WHERE a.ended_at IS NOT NULL
    ON CONFLICT DO NOTHING;
END $$;
