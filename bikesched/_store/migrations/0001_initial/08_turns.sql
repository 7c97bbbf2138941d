-- Jobs that take turns: in a group, or for a unique key. All of this runs under the lock 'turns', so that no turn is
-- given twice. A live job of a group that is at no gate holds a turn, through its waits and retries too.

-- Opens the gate for the next due jobs of these groups. Returns the groups that have more to open than one batch.
CREATE FUNCTION bikesched_grant_turns(groups bytea[]) RETURNS bytea[] LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := bikesched_now();
    batch integer := greatest(2000 / cardinality(groups), 1);
    granted uuid[];
    unfinished bytea[];
    timed uuid[];
    times timestamptz[];
BEGIN
    -- A name with no row in bikesched_handlers gets no turns, as its limits are not known yet.
    WITH allowed AS MATERIALIZED (
        SELECT digest, head.id AS head, rate.free_at,
               h.group_concurrency - held.turns AS by_concurrency, rate.room - held.unstarted AS by_rate
        FROM unnest(groups) AS digest
        CROSS JOIN LATERAL (SELECT * FROM bikesched_at_gate(digest, moment) LIMIT 1) head
        JOIN bikesched_handlers h ON h.name = ANY (ARRAY[head.name])
        CROSS JOIN LATERAL (
            SELECT count(*) AS turns, count(*) FILTER (WHERE j.run = 0) AS unstarted FROM bikesched_jobs j
            WHERE j.group_digest = digest AND j.ended_at IS NULL AND j.gate IS NULL
              AND coalesce(h.group_concurrency, h.group_rate_count) IS NOT NULL
        ) held
        LEFT JOIN LATERAL (SELECT * FROM bikesched_rate_room(digest, h.group_rate_count, h.group_rate_per, moment)
                           WHERE h.group_rate_count IS NOT NULL OFFSET 0) rate ON true
    ), next AS (
        SELECT job.id FROM allowed CROSS JOIN LATERAL (
            SELECT * FROM bikesched_at_gate(digest, moment) LIMIT greatest(least(batch, by_concurrency, by_rate), 0)
        ) job
    )
    -- A turn is never given out of order, so this waits for a lock instead of skipping it.
    SELECT ARRAY(SELECT job.id FROM next CROSS JOIN LATERAL (
               SELECT j.id FROM bikesched_jobs j WHERE j.id = next.id AND j.gate IS NOT NULL FOR NO KEY UPDATE) job),
           array_agg(digest) FILTER (WHERE coalesce(least(by_concurrency, by_rate) > batch, true)),
           array_agg(head) FILTER (WHERE by_rate <= 0 AND free_at IS NOT NULL),
           array_agg(free_at) FILTER (WHERE by_rate <= 0 AND free_at IS NOT NULL)
    INTO granted, unfinished, timed, times FROM allowed;

    PERFORM bikesched_enqueue(granted, NULL, 'group');
    IF timed IS NOT NULL THEN  -- the timer brings the group back here
        UPDATE bikesched_jobs j SET wake_at = least(given.at, j.start_by) FROM unnest(timed, times) AS given (id, at)
        WHERE j.id = ANY (ARRAY[given.id]) AND j.gate IS NOT NULL;
        PERFORM bikesched_notify_timer('timer', min(at)) FROM unnest(times) at;
    END IF;
    RETURN unfinished;
END $$;

CREATE FUNCTION bikesched_at_gate(digest bytea, moment timestamptz) RETURNS TABLE (id uuid, name text)
LANGUAGE sql STABLE AS $$
    SELECT j.id, j.name FROM bikesched_jobs j
    WHERE j.group_digest = digest AND j.ended_at IS NULL AND j.gate = 'group' AND j.run_at <= moment
    ORDER BY j.run_at, j.created_at, j.id
$$;

-- Whether a later call may still join this job. One that is past its start_by is as good as cancelled.
CREATE FUNCTION bikesched_is_joinable(run integer, start_by timestamptz, moment timestamptz) RETURNS boolean
IMMUTABLE RETURN run = 0 AND (start_by IS NULL OR start_by > moment);

-- Of the jobs with each of these keys that have not started, keeps one, with the newest payload. Then opens the gate
-- for one job of each key that has none past it. Returns which jobs were merged into which.
CREATE FUNCTION bikesched_coalesce(digests bytea[], OUT merged uuid[], OUT survivors uuid[]) LANGUAGE plpgsql AS $$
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

-- Follows the insert of jobs with unique keys, and returns `holders` with the jobs that stand for them added.
-- A caller's transaction may stay open for long and must hold no live job, so there the merge waits for its commit.
CREATE FUNCTION bikesched_join_unique(ids uuid[], digests bytea[], holders uuid[], shared boolean)
RETURNS uuid[] LANGUAGE plpgsql AS $$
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
            SELECT j.id FROM bikesched_jobs j
            WHERE j.unique_digest = keyed.digest AND j.ended_at IS NULL AND j.stand_in IS NULL
              AND bikesched_is_joinable(j.run, j.start_by, moment)
            ORDER BY j.gate IS NOT DISTINCT FROM 'unique', j.created_at, j.id LIMIT 1) earlier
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

-- Stores what a starting node declares for its handlers: a JSON array of rows of bikesched_handlers.
CREATE FUNCTION bikesched_declare_handlers(declared text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    regrouped text[];
BEGIN
    PERFORM bikesched_lock('turns');
    WITH changed AS (
        SELECT new.*, old.name IS NULL OR (old.group_concurrency, old.group_rate_count, old.group_rate_per)
                      IS DISTINCT FROM (new.group_concurrency, new.group_rate_count, new.group_rate_per) AS regroups
        FROM jsonb_populate_recordset(NULL::bikesched_handlers, declared::jsonb) new
        LEFT JOIN bikesched_handlers old ON old.name = new.name
        WHERE old IS DISTINCT FROM new
    ), stored AS (
        INSERT INTO bikesched_handlers
        SELECT name, queue, priority, concurrency, rate_count, rate_per, group_concurrency, group_rate_count,
               group_rate_per
        FROM changed
        ON CONFLICT (name) DO UPDATE
        SET queue = excluded.queue, priority = excluded.priority, concurrency = excluded.concurrency,
            rate_count = excluded.rate_count, rate_per = excluded.rate_per,
            group_concurrency = excluded.group_concurrency, group_rate_count = excluded.group_rate_count,
            group_rate_per = excluded.group_rate_per
    )
    SELECT coalesce(array_agg(name) FILTER (WHERE regroups), '{}') INTO regrouped FROM changed HAVING count(*) > 0;
    IF FOUND THEN
        -- Turns that were given under the old limits, and not yet used, are given anew.
        UPDATE bikesched_jobs j SET gate = 'group', lane = NULL
        WHERE j.state = 'scheduled' AND j.name = ANY (regrouped) AND j.group_key IS NOT NULL
          AND j.gate IS NULL AND j.run = 0;
        PERFORM bikesched_post('group', ARRAY(
            SELECT DISTINCT j.group_digest FROM bikesched_jobs j
            WHERE j.state = 'scheduled' AND j.name = ANY (regrouped) AND j.group_key IS NOT NULL));
        PERFORM bikesched_notify('poll');
    END IF;
END $$;
