-- A thread cannot be stopped, so it may outlive its attempt, and even its node's stop(). Its node records it before it
-- lets go of the job, so that no other node makes the same call meanwhile. The record counts while that node is alive.

-- Replaces the node's records. Returns how many it has now, which includes those that a lock has kept from being deleted.
CREATE OR REPLACE FUNCTION bikesched_record_threads(node uuid, job_ids uuid[], steps text[], calls text[])
RETURNS bigint LANGUAGE plpgsql :settings AS $$
BEGIN
    DELETE FROM bikesched_abandoned_threads WHERE ctid = ANY (ARRAY(
        SELECT t.ctid FROM bikesched_abandoned_threads t
        WHERE t.node_id = node AND (t.job_id, t.step, t.call) NOT IN (SELECT * FROM unnest(job_ids, steps, calls))
        ORDER BY t.job_id FOR UPDATE SKIP LOCKED));
    INSERT INTO bikesched_abandoned_threads
    SELECT given.job_id, node, given.step, given.call FROM unnest(job_ids, steps, calls) AS given (job_id, step, call)
    ON CONFLICT DO NOTHING;
    RETURN (SELECT count(*) FROM bikesched_abandoned_threads t WHERE t.node_id = node);
END $$;

-- Whether that call goes on in a thread of another node.
CREATE OR REPLACE FUNCTION bikesched_thread_runs_elsewhere(node uuid, job uuid, step_name text, call_name text)
RETURNS boolean LANGUAGE plpgsql :settings AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM bikesched_abandoned_threads t
        WHERE t.job_id = job AND t.step = step_name AND t.call = call_name AND t.node_id <> node
          AND NOT bikesched_node_is_gone(t.node_id));
END $$;

-- Whether a job stays `running` on a stopped node, for a thread of it. Only cancel(compensate=False) overrules that.
CREATE OR REPLACE FUNCTION bikesched_thread_keeps_job(node uuid, job uuid) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM bikesched_abandoned_threads t WHERE t.job_id = job AND t.node_id = node)
       AND NOT bikesched_node_is_gone(node) AND EXISTS (SELECT FROM bikesched_jobs j WHERE j.id = job AND j.compensate);
END $$;

-- Deletes a batch of the records of nodes that have gone. Returns how many.
CREATE OR REPLACE FUNCTION bikesched_expire_threads(batch integer) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    deleted integer;
BEGIN
    DELETE FROM bikesched_abandoned_threads WHERE ctid = ANY (ARRAY(
        SELECT t.ctid FROM bikesched_abandoned_threads t WHERE bikesched_node_is_gone(t.node_id)
        ORDER BY t.job_id LIMIT batch FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS deleted = ROW_COUNT;
    RETURN deleted;
END $$;
