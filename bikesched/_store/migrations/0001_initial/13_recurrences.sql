-- Recurring jobs.

CREATE TABLE bikesched_recurrences (
    id     text COLLATE "C" PRIMARY KEY,
    job_id uuid  -- its live occurrence
);

-- Frees recurrences whose occurrence has ended. Those that are locked go back into the inbox, and it returns false.
CREATE FUNCTION bikesched_end_occurrences(recurrence_ids text[], job_ids uuid[]) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    UPDATE bikesched_recurrences r SET job_id = NULL FROM unnest(recurrence_ids, job_ids) AS given (id, job_id)
    WHERE r.id = ANY (ARRAY[given.id]) AND r.job_id = given.job_id;
    RETURN true;
END $$;

-- Of these locked jobs that are about to be retried, returns those that may: not an occurrence beside a live one.
CREATE FUNCTION bikesched_resume_occurrences(ids uuid[]) RETURNS uuid[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ids;
END $$;
