-- Counts a RetryAfter that a step has raised, or the handler if `step_name` is empty. It continues a series if the
-- attempt and the progress are the same as last time, unless it is the `first` error. Returns the seconds to wait,
-- and whether it uses an attempt, which it does once the series has lasted a day.
CREATE OR REPLACE FUNCTION bikesched_count_retry_after(
    job uuid, step_name text, attempt_now integer, progress_now integer, first boolean, until timestamptz,
    INOUT delay double precision, OUT uses_attempt boolean
) LANGUAGE plpgsql :settings AS $$
DECLARE
    moment timestamptz := bikesched_now();
    began timestamptz := (
        SELECT r.since FROM bikesched_retry_afters r WHERE r.job_id = job AND r.step = step_name AND NOT first
           AND r.progress = progress_now AND r.attempt >= attempt_now);
BEGIN
    -- A provider that keeps answering "now" must not be called without pause for a day.
    delay := greatest(coalesce(delay, bikesched_seconds(moment, until)), 0,
                      least(coalesce(bikesched_seconds(began, moment), 0) / 10, 1));
    uses_attempt := coalesce(began <= moment - interval '1 day', false);
    IF (began IS NULL OR uses_attempt) AND EXISTS (SELECT FROM bikesched_jobs j WHERE j.id = job) THEN
        INSERT INTO bikesched_retry_afters
        VALUES (job, step_name, coalesce(began, moment), attempt_now + uses_attempt::integer, progress_now)
        ON CONFLICT (job_id, step) DO UPDATE
        SET since = excluded.since, attempt = excluded.attempt, progress = excluded.progress;
    END IF;
END $$;
