-- A node that stops cannot wait for a lock on a job that it has finished. It parks the outcome, so that the job does
-- not run again. The job stays `running` until recovery on some node has stored that outcome.
-- The same goes for a job that must keep its place until a thread of it has ended.

CREATE OR REPLACE FUNCTION bikesched_park_outcome(
    node uuid, job uuid, job_run integer, job_name text, result text, other text
) RETURNS void LANGUAGE plpgsql :settings AS $$
BEGIN
    INSERT INTO bikesched_parked_outcomes VALUES (job, job_run, node, job_name, result, other) ON CONFLICT DO NOTHING;
END $$;

CREATE OR REPLACE FUNCTION bikesched_is_parked(job uuid, job_run integer) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM bikesched_parked_outcomes p WHERE p.job_id = job AND p.run = job_run);
END $$;

-- Stores the parked outcomes whose jobs are free. Returns how many.
CREATE OR REPLACE FUNCTION bikesched_store_parked_outcomes() RETURNS integer LANGUAGE plpgsql :settings AS $$
DECLARE
    parked record;
    stored integer := 0;
BEGIN
    FOR parked IN SELECT p.ctid, p.* FROM bikesched_parked_outcomes p ORDER BY p.job_id FOR UPDATE SKIP LOCKED LOOP
        CONTINUE WHEN bikesched_thread_keeps_job(parked.node_id, parked.job_id);
        CONTINUE WHEN bikesched_skip_locked_jobs(ARRAY[parked.job_id]) <> '{}';
        PERFORM bikesched_finish(
            parked.node_id, ARRAY[parked.name], ARRAY(SELECT parked.job_id WHERE parked.other IS NULL),
            ARRAY(SELECT parked.run WHERE parked.other IS NULL), ARRAY(SELECT parked.result WHERE parked.other IS NULL),
            parked.other);
        DELETE FROM bikesched_parked_outcomes p WHERE p.ctid = parked.ctid;
        stored := stored + 1;
    END LOOP;
    RETURN stored;
END $$;
