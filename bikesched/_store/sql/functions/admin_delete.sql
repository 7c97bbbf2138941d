-- Deleting jobs on an operator's word: never one that its parent needs, and a live one only once it has been undone.

-- Whether there is such a job, and it can still run or be retried. As in retention, it needs its children until then.
CREATE OR REPLACE FUNCTION bikesched_needs_children(parent uuid) RETURNS boolean
LANGUAGE plpgsql STABLE STRICT :settings AS $$
BEGIN
    RETURN (SELECT j.state <> 'succeeded' FROM bikesched_jobs j WHERE j.id = parent) IS TRUE;
END $$;

-- The same for the child of one step. A parent needs none from before its latest restart.
CREATE OR REPLACE FUNCTION bikesched_needs_child(parent uuid, step text) RETURNS boolean
LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN NOT bikesched_is_before_restart(step) AND bikesched_needs_children(parent);
END $$;

-- Those of these jobs that must stay even if the others go: their parents need them, and are not being deleted.
CREATE OR REPLACE FUNCTION bikesched_needed_children(ids uuid[]) RETURNS uuid[] LANGUAGE plpgsql STABLE :settings AS $$
BEGIN
    RETURN ARRAY(
        WITH RECURSIVE child AS (
            SELECT j.id, j.parent_id FROM bikesched_jobs j
            WHERE j.id = ANY (ids) AND bikesched_needs_child(j.parent_id, j.parent_step)
              AND (SELECT true FROM bikesched_deletions d WHERE d.job_id = j.parent_id) IS NULL
        ), needed (generation) AS (
            SELECT ARRAY(SELECT c.id FROM child c
                         JOIN (SELECT parent_id FROM child EXCEPT SELECT unnest(ids)) staying USING (parent_id))
            UNION ALL
            SELECT ARRAY(SELECT id FROM child WHERE parent_id IN (SELECT unnest(needed.generation)))
            FROM needed WHERE needed.generation <> '{}'
        )
        SELECT unnest(needed.generation) FROM needed);
END $$;

-- Deletes those of these locked jobs that have ended and that no parent needs, parents first. Returns their ids.
CREATE OR REPLACE FUNCTION bikesched_delete_ended(ids uuid[]) RETURNS uuid[] LANGUAGE plpgsql :settings AS $$
DECLARE
    deleted uuid[] := '{}';
    latest uuid[];
BEGIN
    LOOP
        WITH removed AS (
            DELETE FROM bikesched_jobs j
            WHERE j.id = ANY (ids) AND j.ended_at IS NOT NULL
              AND bikesched_needs_child(j.parent_id, j.parent_step) IS NOT TRUE
            RETURNING j.id
        )
        SELECT array_agg(id) INTO latest FROM removed;
        deleted := deleted || latest;
        EXIT WHEN latest IS NULL OR cardinality(deleted) = cardinality(ids);
    END LOOP;
    DELETE FROM bikesched_deletions d WHERE d.job_id = ANY (deleted);
    RETURN deleted;
END $$;

-- Deletes the `accepted` jobs, which are locked and cancelled, or marks them to go later. Those of the `locked` jobs
-- that were marked before go too if they can. Returns the ids that are `deleted`, and those that are still `unwinding`.
CREATE OR REPLACE FUNCTION bikesched_delete_or_mark(
    accepted uuid[], locked uuid[], call uuid, OUT deleted uuid[], OUT unwinding uuid[]
) LANGUAGE plpgsql :settings AS $$
DECLARE
    -- A job whose compensation has failed since it was marked stays, because the operator has not seen that failure.
    ids uuid[] := ARRAY(
        SELECT unnest(accepted)
        UNION SELECT d.job_id FROM bikesched_deletions d WHERE d.job_id = ANY (locked)
          AND (SELECT j.state FROM bikesched_jobs j WHERE j.id = d.job_id) <> 'compensation_failed');
BEGIN
    deleted := bikesched_delete_ended(ids);
    unwinding := ARRAY(SELECT unnest(ids) EXCEPT SELECT unnest(deleted));
    INSERT INTO bikesched_deletions SELECT unnest(unwinding), call ON CONFLICT (job_id) DO NOTHING;
END $$;

-- Deletes a batch of the marked jobs that have been undone by now. Returns how many.
CREATE OR REPLACE FUNCTION bikesched_finish_deletions(batch integer) RETURNS integer LANGUAGE plpgsql :settings AS $$
DECLARE
    ready record;
    deleted uuid[];
BEGIN
    IF NOT EXISTS (SELECT FROM bikesched_deletions) THEN
        RETURN 0;
    END IF;
    PERFORM bikesched_lock('deletions');
    DELETE FROM bikesched_deletions d WHERE (SELECT true FROM bikesched_jobs j WHERE j.id = d.job_id) IS NULL;
    SELECT array_agg(job_id) AS ids, array_agg(call_id) AS calls INTO ready FROM (
        SELECT d.* FROM bikesched_deletions d CROSS JOIN LATERAL (
            SELECT FROM bikesched_jobs j
            WHERE j.id = d.job_id AND j.ended_at IS NOT NULL AND j.state <> 'compensation_failed'
              AND bikesched_needs_child(j.parent_id, j.parent_step) IS NOT TRUE
            FOR UPDATE SKIP LOCKED) job
        LIMIT batch) marked;
    -- Read the marks again, since a retry may have removed one before its job was locked.
    deleted := bikesched_delete_ended(ARRAY(SELECT d.job_id FROM bikesched_deletions d
      WHERE d.job_id = ANY (ready.ids)));
    UPDATE bikesched_audit a SET count = a.count + gone.count FROM (
        SELECT m.call, count(*) FROM unnest(ready.ids, ready.calls) AS m (id, call)
        WHERE m.id IN (SELECT unnest(deleted)) GROUP BY m.call) gone
    WHERE a.id = ANY (ARRAY[gone.call]);
    RETURN cardinality(deleted);
END $$;
