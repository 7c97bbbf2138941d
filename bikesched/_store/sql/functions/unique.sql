-- Jobs that share a unique key. One of them is past the gate, and those that have not started become one.
-- Apart from the caller's half of bikesched_join_unique, this runs under the lock 'turns'.

-- Whether a later call may still join this job. One that is past its start_by is as good as cancelled.
CREATE OR REPLACE FUNCTION bikesched_is_joinable(run integer, start_by timestamptz, moment timestamptz) RETURNS boolean
IMMUTABLE RETURN run = 0 AND (start_by IS NULL OR start_by > moment);

-- Of the jobs with each of these keys that have not started, keeps one, with the newest payload. Then opens the gate
-- for one job of each key that has none past it. Returns which jobs were merged into which.
CREATE OR REPLACE FUNCTION bikesched_coalesce(digests bytea[], OUT merged uuid[], OUT survivors uuid[]) LANGUAGE plpgsql :settings AS $$
DECLARE
    moment timestamptz := bikesched_now();
    keys bytea[] := ARRAY(SELECT DISTINCT unnest(digests));
    sorted record;
BEGIN
    WITH unstarted AS MATERIALIZED (
        SELECT job.* FROM unnest(keys) AS digest CROSS JOIN LATERAL (
            SELECT j.id, j.unique_digest, j.gate, j.created_at, j.run_at, j.payload, j.debounced, j.stand_in
            FROM bikesched_jobs j
            WHERE j.unique_digest = digest AND j.ended_at IS NULL AND bikesched_is_joinable(j.run, j.start_by, moment)
            FOR UPDATE) job
    ), paired AS (
        SELECT *, first_value(id) OVER (
            PARTITION BY unique_digest
            ORDER BY gate IS NOT DISTINCT FROM 'unique', stand_in IS TRUE, created_at, id) AS survivor
        FROM unstarted
    ), amended AS (
        -- A stand-in that survives is a job like any other from now on, whose id later callers are given.
        UPDATE bikesched_jobs j SET payload = newest.payload, stand_in = NULL
        FROM (SELECT DISTINCT ON (survivor) * FROM paired ORDER BY survivor, created_at DESC, id DESC) newest
        WHERE j.id = ANY (ARRAY[newest.survivor]) AND (newest.id <> newest.survivor OR newest.stand_in)
        RETURNING j.id, newest.debounced AND newest.id <> newest.survivor AS debounced, newest.run_at
    )
    SELECT array_agg(id) AS merged, array_agg(survivor) AS survivors,
           array_agg(id) FILTER (WHERE stand_in) AS unseen, array_agg(id) FILTER (WHERE stand_in IS NOT TRUE) AS seen,
           ARRAY(SELECT id FROM amended WHERE debounced ORDER BY id) AS delayed,
           ARRAY(SELECT run_at FROM amended WHERE debounced ORDER BY id) AS delayed_until
    INTO sorted FROM paired WHERE id <> survivor;

    merged := sorted.merged;
    survivors := sorted.survivors;
    IF merged IS NOT NULL THEN
        -- One that is put off gives back its group's turn.
        UPDATE bikesched_jobs j
        SET start_by = j.start_by + (given.at - j.run_at),
            gate = coalesce(j.gate, CASE WHEN j.group_digest IS NOT NULL THEN 'group' END)
        FROM unnest(sorted.delayed, sorted.delayed_until) AS given (id, at)
        WHERE j.id = ANY (ARRAY[given.id]) AND num_nonnulls(j.start_by, j.group_digest) > 0;
        PERFORM bikesched_enqueue(sorted.delayed, sorted.delayed_until);
        -- An idempotency key goes on naming the job that does the work.
        UPDATE bikesched_idempotency_keys k SET job_id = given.survivor
        FROM unnest(merged, survivors) AS given (id, survivor)
        JOIN bikesched_jobs j ON j.id = ANY (ARRAY[given.id])
        WHERE k.digest = ANY (ARRAY[bikesched_digest(j.name, j.idempotency_key)]);
        DELETE FROM bikesched_jobs j WHERE j.id = ANY (sorted.unseen);
        PERFORM bikesched_cancel(sorted.seen, 'coalesced with another job of its unique_key', true);
    END IF;
    PERFORM bikesched_enqueue(ARRAY(
        SELECT job.id FROM unnest(keys) AS digest
        CROSS JOIN LATERAL (
            SELECT j.id FROM bikesched_jobs j WHERE j.unique_digest = digest AND j.ended_at IS NULL
            ORDER BY j.gate IS NOT DISTINCT FROM 'unique', j.created_at, j.id LIMIT 1) first
        CROSS JOIN LATERAL (  -- locked, or one that is being cancelled would be brought back
            SELECT j.id FROM bikesched_jobs j WHERE j.id = first.id AND j.gate IS NOT DISTINCT FROM 'unique'
            FOR NO KEY UPDATE) job
    ), NULL, 'unique');
END $$;

-- The job that bikesched_coalesce would keep, if it saw only that many of the key's jobs.
CREATE OR REPLACE FUNCTION bikesched_job_to_join(digest bytea, moment timestamptz, among integer) RETURNS TABLE (id uuid)
LANGUAGE sql STABLE AS $$
    SELECT j.id
    FROM (SELECT * FROM bikesched_jobs j WHERE j.unique_digest = digest AND j.ended_at IS NULL LIMIT among) j
    WHERE j.stand_in IS NULL AND bikesched_is_joinable(j.run, j.start_by, moment)
    ORDER BY j.gate IS NOT DISTINCT FROM 'unique', j.created_at, j.id LIMIT 1
$$;

-- Follows the insert of jobs with unique keys, and returns `holders` with the jobs that stand for them added.
-- A caller's transaction may stay open for long and must hold no live job, so there the merge waits for its commit.
CREATE OR REPLACE FUNCTION bikesched_join_unique(ids uuid[], digests bytea[], holders uuid[], shared boolean)
RETURNS uuid[] LANGUAGE plpgsql :settings AS $$
DECLARE
    moment timestamptz := bikesched_now();
    merged uuid[];
    survivors uuid[];
BEGIN
    IF shared THEN
        PERFORM bikesched_lock('turns');
        UPDATE bikesched_jobs j SET stand_in = true
        WHERE j.id = ANY (ids) AND bikesched_is_joinable(j.run, j.start_by, moment)
          AND j.gate IS NOT DISTINCT FROM 'unique';
        SELECT * INTO merged, survivors FROM bikesched_coalesce(array_remove(digests, NULL));
    ELSE
        SELECT array_agg(new_id), array_agg(earlier.id) INTO merged, survivors
        FROM (SELECT digest, array_agg(id) AS ids FROM unnest(ids, digests) AS given (id, digest) GROUP BY digest) keyed
        CROSS JOIN LATERAL (
            -- It is nearly always among the first few, and a transaction may have made a million stand-ins after it.
            SELECT id FROM bikesched_job_to_join(keyed.digest, moment, 20) WHERE id <> ALL (keyed.ids)
            UNION ALL SELECT id FROM bikesched_job_to_join(keyed.digest, moment, NULL) LIMIT 1) earlier
        CROSS JOIN unnest(keyed.ids) AS new_id
        WHERE earlier.id <> new_id;
        UPDATE bikesched_jobs j SET stand_in = true WHERE j.id = ANY (merged);
        PERFORM bikesched_post('unique', array_remove(digests, NULL));
    END IF;
    RETURN ARRAY(
        SELECT coalesce(pair.survivor, given.holder) FROM unnest(ids, holders) WITH ORDINALITY AS given (id, holder, n)
        LEFT JOIN unnest(merged, survivors) AS pair (id, survivor) ON pair.id = coalesce(given.holder, given.id)
        ORDER BY given.n);
END $$;
