-- Unique keys. Only one live job of a key has the permit to run, and the jobs that have not started are merged into
-- one. This runs under the keys' locks (permit_locks.sql), except for bikesched_join_unique in a caller's transaction.
-- The column `stand_in` marks a duplicate whose id no caller was given. It only carries a newer payload to the job that
-- it is merged into, and is then deleted.

-- Whether a later call may still join this job. One that is past its start_by is as good as cancelled.
CREATE OR REPLACE FUNCTION bikesched_is_joinable(run integer, start_by timestamptz, moment timestamptz) RETURNS boolean
IMMUTABLE RETURN run = 0 AND (start_by IS NULL OR start_by > moment);

-- Locks what merging these keys would change: their jobs that have not started or that wait for the permit, and those
-- jobs' idempotency keys. Returns the keys for which another transaction holds some of that.
CREATE OR REPLACE FUNCTION bikesched_skip_locked_unique(digests bytea[]) RETURNS bytea[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT DISTINCT j.unique_digest
        FROM (SELECT DISTINCT unnest(digests)) AS given (digest), bikesched_jobs_with_key(given.digest) j
        WHERE CASE WHEN j.run > 0 AND j.gate IS DISTINCT FROM 'unique' THEN false
                   WHEN (SELECT true FROM bikesched_jobs own WHERE own.id = j.id FOR UPDATE SKIP LOCKED) IS NULL
                   THEN true
                   WHEN j.idempotency_key IS NOT NULL THEN (
                       SELECT (SELECT true FROM bikesched_idempotency_keys own WHERE own.digest = k.digest
                               FOR UPDATE SKIP LOCKED) IS NULL
                       FROM bikesched_idempotency_keys k
                       WHERE k.digest = bikesched_digest(j.name, j.idempotency_key)) END);
END $$;

-- As above, but it waits a moment for a lock that may be a claim's: a caller should not be given the id of a job that
-- is just starting. A key that already has a duplicate waiting to be merged is not waited for.
CREATE OR REPLACE FUNCTION bikesched_lock_unique(digests bytea[]) RETURNS bytea[] LANGUAGE plpgsql AS $$
DECLARE
    skipped bytea[] := bikesched_skip_locked_unique(digests);
BEGIN
    FOR tries IN 1 .. 20 LOOP
        EXIT WHEN skipped = '{}' OR skipped <@ ARRAY(
            SELECT j.unique_digest FROM unnest(skipped) AS digest, bikesched_jobs_with_key(digest) j WHERE j.stand_in);
        PERFORM pg_sleep(0.001 * greatest(tries - 10, 1));
        skipped := bikesched_skip_locked_unique(skipped);
    END LOOP;
    RETURN skipped;
END $$;

-- For each of these keys, merges the jobs that have not started into one, which gets the newest payload. Then grants
-- the permit to one job of each key that has no holder. Returns which jobs were merged into which. Callers have locked
-- the keys' jobs. A job that has been committed since has an inbox entry of its own, and may be skipped.
CREATE OR REPLACE FUNCTION bikesched_merge_unique(
    digests bytea[], OUT merged uuid[], OUT survivors uuid[]
) LANGUAGE plpgsql :settings AS $$
DECLARE
    moment timestamptz := bikesched_now();
    keys bytea[] := ARRAY(SELECT DISTINCT unnest(digests));
    batch record;
    reads bigint := bikesched_index_reads('bikesched_jobs_unique_changes');
BEGIN
    WITH live AS MATERIALIZED (
        SELECT digest, j.id FROM unnest(keys) AS digest CROSS JOIN bikesched_jobs_with_key(digest) j
    ), unstarted AS MATERIALIZED (
        SELECT job.* FROM live CROSS JOIN LATERAL (
            SELECT j.id, j.unique_digest, j.gate, j.created_at, j.run_at, j.payload, j.debounced, j.stand_in,
                   j.debounce_limit
            FROM bikesched_jobs j
            WHERE j.id = live.id AND j.ended_at IS NULL AND bikesched_is_joinable(j.run, j.start_by, moment)
            FOR UPDATE SKIP LOCKED) job
    ), paired AS (
        SELECT *, first_value(id) OVER key AS survivor, min(debounce_limit) OVER key AS shortest_limit
        FROM unstarted
        WINDOW key AS (
            PARTITION BY unique_digest ORDER BY gate IS NOT DISTINCT FROM 'unique', stand_in IS TRUE, created_at, id
            ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING)
    ), amended AS (
        -- A duplicate that survives becomes an ordinary job, whose id later callers are given.
        UPDATE bikesched_jobs j SET payload = newest.payload, stand_in = NULL, debounce_limit = newest.shortest_limit
        FROM (SELECT DISTINCT ON (survivor) * FROM paired ORDER BY survivor, created_at DESC, id DESC) newest
        WHERE j.id = ANY (ARRAY[newest.survivor]) AND (newest.id <> newest.survivor OR newest.stand_in)
        -- A job that is due and has reached its limit is left alone, or each call would take its group's permit away.
        RETURNING j.id, least(newest.run_at, bikesched_after(j.created_at, j.debounce_limit)) AS run_at,
                  newest.debounced AND newest.id <> newest.survivor
                  AND (j.run_at <= moment AND bikesched_after(j.created_at, j.debounce_limit) <= moment) IS NOT TRUE
                  AS debounced
    )
    SELECT array_agg(id) AS merged, array_agg(survivor) AS survivors, ARRAY(SELECT DISTINCT digest FROM live) AS in_use,
           array_agg(id) FILTER (WHERE stand_in) AS to_delete,
           array_agg(id) FILTER (WHERE stand_in IS NOT TRUE) AS to_cancel,
           ARRAY(SELECT id FROM amended WHERE debounced ORDER BY id) AS delayed,
           ARRAY(SELECT run_at FROM amended WHERE debounced ORDER BY id) AS delayed_until
    INTO batch FROM paired WHERE id <> survivor;

    merged := batch.merged;
    survivors := batch.survivors;
    IF merged IS NOT NULL THEN
        -- A job that is postponed by a debounce gives back its group's permit.
        UPDATE bikesched_jobs j
        SET start_by = j.start_by + (given.at - j.run_at),
            gate = coalesce(j.gate, CASE WHEN j.group_digest IS NOT NULL THEN 'group' END)
        FROM unnest(batch.delayed, batch.delayed_until) AS given (id, at)
        WHERE j.id = ANY (ARRAY[given.id]) AND num_nonnulls(j.start_by, j.group_digest) > 0;
        PERFORM bikesched_enqueue(batch.delayed, batch.delayed_until);
        -- An idempotency key goes on naming the job that does the work.
        UPDATE bikesched_idempotency_keys k SET job_id = given.survivor, merged = true
        FROM unnest(batch.merged, survivors) AS given (id, survivor)
        JOIN bikesched_jobs j ON j.id = ANY (ARRAY[given.id])
        WHERE k.digest = ANY (ARRAY[bikesched_digest(j.name, j.idempotency_key)]);
        UPDATE bikesched_idempotency_keys k SET job_id = given.survivor
        FROM unnest(batch.merged, survivors) AS given (id, survivor)
        WHERE k.merged AND k.job_id = ANY (ARRAY[given.id]);
        DELETE FROM bikesched_jobs j WHERE j.id = ANY (batch.to_delete);
        PERFORM bikesched_cancel(batch.to_cancel, 'coalesced with another job of its unique_key', true);
    END IF;
    PERFORM bikesched_enqueue(ARRAY(
        SELECT job.id FROM unnest(batch.in_use) AS digest
        CROSS JOIN LATERAL (
            SELECT j.id FROM bikesched_jobs_with_key(digest) j
            ORDER BY j.gate IS NOT DISTINCT FROM 'unique', j.created_at, j.id LIMIT 1) first
        CROSS JOIN LATERAL (  -- lock it, or a job that is being cancelled could be enqueued again
            SELECT j.id FROM bikesched_jobs j WHERE j.id = first.id AND j.gate IS NOT DISTINCT FROM 'unique'
            FOR NO KEY UPDATE SKIP LOCKED) job
    ), NULL, 'unique');
    PERFORM bikesched_bookmark_keys(
        keys, bikesched_index_reads('bikesched_jobs_unique_changes') - reads, coalesce(cardinality(merged), 0));
END $$;

-- The job that bikesched_merge_unique would keep, if it saw only that many of the key's jobs.
CREATE OR REPLACE FUNCTION bikesched_job_to_join(digest bytea, moment timestamptz, max_rows integer)
RETURNS TABLE (id uuid)
LANGUAGE sql STABLE AS $$
    SELECT j.id
    FROM (SELECT * FROM bikesched_jobs_with_key(digest) LIMIT max_rows) j
    WHERE j.stand_in IS NULL AND bikesched_is_joinable(j.run, j.start_by, moment)
    ORDER BY j.gate IS NOT DISTINCT FROM 'unique', j.created_at, j.id LIMIT 1
$$;

-- Locks the keys of new jobs. A job that is the only one of its key needs no merge, and is stored with the permit.
-- Returns the digests with NULL for those, or NULL if all are such.
CREATE OR REPLACE FUNCTION bikesched_keys_in_use(digests bytea[]) RETURNS bytea[] LANGUAGE plpgsql AS $$
DECLARE
    in_use bytea[];
    reads bigint := bikesched_index_reads('bikesched_jobs_unique_changes');
BEGIN
    PERFORM bikesched_lock_permits(array_remove(digests, NULL));
    in_use := ARRAY(
        SELECT CASE WHEN digest IS NULL THEN NULL
                    WHEN count(*) OVER (PARTITION BY digest) > 1 OR EXISTS (SELECT FROM bikesched_jobs_with_key(digest))
                    THEN digest END
        FROM unnest(digests) WITH ORDINALITY AS given (digest, n) ORDER BY n);
    reads := bikesched_index_reads('bikesched_jobs_unique_changes') - reads;
    IF bikesched_is_wasteful(4 * reads / cardinality(digests), 0) THEN
        RETURN digests;  -- the merge saves bookmarks for them
    END IF;
    RETURN CASE WHEN array_remove(in_use, NULL) <> '{}' THEN in_use END;
END $$;

-- Runs after jobs with unique keys are inserted. Returns `existing_ids`, with the id of the surviving job for each
-- duplicate. A caller's transaction may stay open for long and must not lock live jobs, so there the merge is left to
-- the inbox. So is that of a key whose job another transaction has locked.
CREATE OR REPLACE FUNCTION bikesched_join_unique(ids uuid[], digests bytea[], existing_ids uuid[], shared boolean)
RETURNS uuid[] LANGUAGE plpgsql :settings AS $$
DECLARE
    moment timestamptz := bikesched_now();
    merged uuid[];
    survivors uuid[];
    keys bytea[] := array_remove(digests, NULL);
    deferred bytea[] := keys;
    joined record;
BEGIN
    IF shared THEN
        PERFORM bikesched_lock_permits(keys);
        deferred := bikesched_lock_unique(keys);
        UPDATE bikesched_jobs j SET stand_in = true
        WHERE j.id = ANY (ids) AND bikesched_is_joinable(j.run, j.start_by, moment)
          AND j.gate IS NOT DISTINCT FROM 'unique' AND j.unique_digest <> ALL (deferred);
        SELECT * INTO merged, survivors FROM bikesched_merge_unique(bikesched_without(keys, deferred));
    END IF;
    IF deferred <> '{}' THEN
        SELECT array_agg(new_id) AS merged, array_agg(earlier.id) AS survivors INTO joined
        FROM (SELECT digest, array_agg(id) AS ids FROM unnest(ids, digests) AS given (id, digest)
              WHERE NOT shared OR digest = ANY (deferred) GROUP BY digest) keyed
        CROSS JOIN LATERAL (
            -- Try the first 20 jobs first: it is nearly always among them, and a million duplicates may follow.
            SELECT id FROM bikesched_job_to_join(keyed.digest, moment, 20) WHERE id <> ALL (keyed.ids)
            UNION ALL SELECT id FROM bikesched_job_to_join(keyed.digest, moment, NULL) LIMIT 1) earlier
        CROSS JOIN unnest(keyed.ids) AS new_id
        WHERE earlier.id <> new_id;
        UPDATE bikesched_jobs j SET stand_in = true WHERE j.id = ANY (joined.merged);
        PERFORM bikesched_add_to_inbox('unique', deferred);
        merged := merged || joined.merged;
        survivors := survivors || joined.survivors;
    END IF;
    RETURN ARRAY(
        SELECT coalesce(pair.survivor, given.existing_id)
        FROM unnest(ids, existing_ids) WITH ORDINALITY AS given (id, existing_id, n)
        LEFT JOIN unnest(merged, survivors) AS pair (id, survivor) ON pair.id = coalesce(given.existing_id, given.id)
        ORDER BY given.n);
END $$;
