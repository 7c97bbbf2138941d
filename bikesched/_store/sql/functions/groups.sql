-- Groups: granting permits within a group's concurrency and rate, and storing the limits that handlers declare. A group's
-- permits are granted under its lock: see permit_locks.sql. A live job of a group holds a permit exactly when its `gate`
-- is NULL or 'rate', also while it waits or is between attempts.

-- What a group's rate has room for beyond the jobs that are about to start, and the seconds until that is one more.
CREATE OR REPLACE FUNCTION bikesched_group_room(
    saved bikesched_bookmarks, allowed integer, per double precision, moment timestamptz
) RETURNS TABLE (room bigint, free_in double precision) LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
    SELECT rate.room - unused.permits, rate.free_in
    -- Count only up to the limit, and only jobs that are due, since a million jobs may hold permits.
    FROM (SELECT count(*) AS permits FROM (
        SELECT FROM bikesched_permit_holders(saved) j WHERE j.run_at <= moment AND j.unused LIMIT allowed) counted) unused
    CROSS JOIN bikesched_rate_room(saved.subject, allowed, per, unused.permits + 1) rate;
END $$;

-- Sets timers on these blocked jobs, to look at their groups again when their rates have room. Returns the groups of
-- those that are locked.
CREATE OR REPLACE FUNCTION bikesched_time_groups(ids uuid[], seconds double precision[]) RETURNS bytea[]
LANGUAGE plpgsql STRICT AS $$
DECLARE
    moment timestamptz := bikesched_now();
    skipped uuid[] := bikesched_skip_locked_jobs(ids);
BEGIN
    UPDATE bikesched_jobs j
    SET wake_at = least(bikesched_after(moment, given.delay), j.start_by), changed_in = pg_current_xact_id()
    FROM unnest(ids, seconds) AS given (id, delay)
    WHERE j.id = ANY (ARRAY[given.id]) AND j.gate IS NOT NULL AND given.id <> ALL (skipped)
      AND (j.run_at <= moment OR j.wake_at IS DISTINCT FROM j.run_at);  -- unless a debounce has just postponed it
    PERFORM bikesched_notify_timer('timer', bikesched_after(moment, min(delay))) FROM unnest(seconds) delay;
    RETURN ARRAY(SELECT j.group_digest FROM bikesched_jobs j WHERE j.id = ANY (skipped));
END $$;

-- A group's jobs that are due for a new attempt, and wait for its rate with their permits.
CREATE OR REPLACE FUNCTION bikesched_group_retries(digest bytea) RETURNS SETOF bikesched_jobs LANGUAGE sql STABLE AS $$
    SELECT * FROM bikesched_jobs j WHERE j.group_digest = digest AND j.ended_at IS NULL AND j.gate = 'rate'
    ORDER BY j.run_at, j.created_at, j.id
$$;

-- Lets those jobs go on as far as their groups' rates allow. Returns the groups in which one was locked.
CREATE OR REPLACE FUNCTION bikesched_grant_retries(groups bytea[], moment timestamptz) RETURNS bytea[]
LANGUAGE plpgsql AS $$
DECLARE
    waiting record;
    next uuid[];
    skipped uuid[];
    blocked bytea[];
BEGIN
    FOR waiting IN
        SELECT digest, first.id AS first, rate.* FROM unnest(groups) digest
        CROSS JOIN LATERAL (SELECT j.id, j.name FROM bikesched_group_retries(digest) j LIMIT 1) first
        JOIN bikesched_handlers h ON h.name = ANY (ARRAY[first.name])
        CROSS JOIN bikesched_group_room(bikesched_group_bookmark(digest), h.group_rate_count, h.group_rate_per, moment) rate
    LOOP
        IF waiting.room <= 0 THEN
            IF waiting.free_in IS NOT NULL THEN  -- otherwise the claim of the jobs that are about to start looks again
                blocked := blocked || bikesched_time_groups(ARRAY[waiting.first], ARRAY[waiting.free_in]);
            END IF;
            CONTINUE;
        END IF;
        next := ARRAY(SELECT j.id FROM bikesched_group_retries(waiting.digest) j LIMIT waiting.room);
        skipped := bikesched_skip_locked_jobs(next);
        IF skipped <> '{}' THEN
            blocked := blocked || waiting.digest;
        END IF;
        PERFORM bikesched_enqueue(ARRAY(SELECT j.id FROM bikesched_jobs_by_id(bikesched_without(next, skipped)) j
                                        WHERE j.gate = 'rate'), NULL, 'rate');
    END LOOP;
    RETURN blocked;
END $$;

-- Grants permits to the next due jobs of these groups. Returns the groups that may have more to grant than one batch,
-- and those that are `blocked` because another transaction has locked the job that comes next.
CREATE OR REPLACE FUNCTION bikesched_grant_permits(
    groups bytea[],
    crowded boolean DEFAULT false,  -- many more groups may wait in the inbox, so a fair one gets one permit for now
    OUT unfinished bytea[], OUT blocked bytea[]
) LANGUAGE plpgsql :settings AS $$
DECLARE
    moment timestamptz := bikesched_now();
    batch integer := greatest(2000 / cardinality(groups), 1);
    granted uuid[];
    with_locked_retries bytea[];
    timed uuid[];
    delays double precision[];
    reads bigint := bikesched_group_reads();
BEGIN
    IF bytea '' = ANY (groups) THEN
        PERFORM bikesched_regroup();
    END IF;
    with_locked_retries := bikesched_grant_retries(groups, moment);
    -- A name with no row in bikesched_handlers gets no permits, as its limits are not known yet.
    WITH allowed AS MATERIALIZED (
        SELECT digest, saved, ahead.latest, first_waiter.id AS first_waiter, rate.free_in,
               CASE WHEN crowded AND h.fair THEN 1 ELSE batch END AS most,
               h.group_concurrency - held.permits AS by_concurrency, rate.room AS by_rate
        FROM bikesched_group_bookmarks(groups) saved
        CROSS JOIN LATERAL (SELECT saved.subject) AS given (digest)
        CROSS JOIN bikesched_due_in_future(digest, moment) ahead
        CROSS JOIN LATERAL (SELECT j.id, j.name FROM bikesched_permit_waiters(saved, moment, ahead.latest) j
                            LIMIT 1) first_waiter
        JOIN bikesched_handlers h ON h.name = ANY (ARRAY[first_waiter.name])
        -- Count only up to the limit, since a million jobs may hold permits.
        CROSS JOIN LATERAL (SELECT count(*) AS permits FROM (
            SELECT FROM bikesched_permit_holders(saved)
            UNION ALL SELECT FROM bikesched_group_retries(digest) WHERE h.group_rate_count IS NOT NULL
            LIMIT coalesce(h.group_concurrency, 0)) counted) held
        LEFT JOIN LATERAL (SELECT * FROM bikesched_group_room(saved, h.group_rate_count, h.group_rate_per, moment)
                           WHERE h.group_rate_count IS NOT NULL OFFSET 0) rate ON true
    ), next AS (
        -- A locked job's permit is set aside for it, so that it keeps its place in the order. So is that of a job which a
        -- debounce has postponed during this statement, until the group is looked at again.
        SELECT digest, job.id, (SELECT true FROM bikesched_jobs j WHERE j.id = job.id AND j.gate IS NOT NULL
                                AND j.run_at IS NOT DISTINCT FROM job.run_at FOR NO KEY UPDATE SKIP LOCKED) AS free
        FROM allowed CROSS JOIN LATERAL (
            SELECT j.id, j.run_at FROM bikesched_permit_waiters(saved, moment, latest) j
            LIMIT greatest(least(most, by_concurrency, by_rate), 0)
        ) job
    )
    SELECT ARRAY(SELECT id FROM next WHERE free),
           ARRAY(SELECT digest FROM next WHERE free IS NULL),
           array_agg(digest) FILTER (WHERE coalesce(least(by_concurrency, by_rate) > most, true)),
           array_agg(first_waiter) FILTER (WHERE by_rate <= 0 AND free_in IS NOT NULL),
           array_agg(free_in) FILTER (WHERE by_rate <= 0 AND free_in IS NOT NULL)
    INTO granted, blocked, unfinished, timed, delays FROM allowed;
    unfinished := nullif(bikesched_without(unfinished, blocked), '{}');

    PERFORM bikesched_enqueue(granted, bikesched_due_after_last_permit(granted), 'group');
    PERFORM bikesched_bookmark_groups(groups, bikesched_group_reads() - reads, cardinality(granted));
    blocked := blocked || with_locked_retries || bikesched_time_groups(timed, delays);
END $$;

-- Passes the permits of jobs that a node has just ended to their groups' next jobs, so that the claim in the same
-- transaction can take those.
CREATE OR REPLACE FUNCTION bikesched_pass_permits(ended uuid[]) RETURNS void LANGUAGE plpgsql STRICT :settings AS $$
DECLARE
    groups bytea[] := ARRAY(SELECT DISTINCT j.group_digest FROM bikesched_jobs j WHERE j.id = ANY (ended));
BEGIN
    PERFORM bikesched_lock_permits(groups);
    PERFORM bikesched_grant_permits(groups) WHERE cardinality(groups) > 0;  -- the inbox handles the rest
END $$;

-- Takes back the permits of those of these jobs that have not started. Returns the jobs that were locked.
CREATE OR REPLACE FUNCTION bikesched_revoke_permits(ids uuid[]) RETURNS uuid[] LANGUAGE plpgsql :settings AS $$
DECLARE
    skipped uuid[] := bikesched_skip_locked_jobs(ids);
    groups bytea[];
BEGIN
    WITH revoked AS (
        UPDATE bikesched_jobs j SET gate = 'group', lane = NULL, changed_in = pg_current_xact_id(),
            -- Back to the front of its group, as bikesched_due_after_last_permit may have made it due later.
            run_at = least(j.run_at, (SELECT w.run_at FROM bikesched_group_bookmark(j.group_digest) saved,
                                      bikesched_permit_waiters(saved, j.run_at) w
                                      WHERE j.wake_at IS DISTINCT FROM j.run_at LIMIT 1))
        WHERE j.id = ANY (bikesched_without(ids, skipped))
          AND j.begun = 0 AND num_nonnulls(j.gate, j.node_id, j.ended_at) = 0
        RETURNING j.group_digest
    )
    SELECT array_agg(group_digest) INTO groups FROM revoked;
    PERFORM bikesched_add_to_inbox('group', groups);
    RETURN skipped;
END $$;

-- Applies changed group limits or fairness (see bikesched_regroupings) to one batch of scheduled jobs. If jobs remain,
-- it adds an empty group digest to the inbox, which makes bikesched_grant_permits call this again.
CREATE OR REPLACE FUNCTION bikesched_regroup() RETURNS void LANGUAGE plpgsql :settings AS $$
DECLARE
    budget integer := 2000;
    task bikesched_regroupings;
    found_jobs record;
BEGIN
    FOR task IN SELECT * FROM bikesched_regroupings r ORDER BY r.name LOOP
        IF task.finding_groups THEN
            IF NOT bikesched_find_groups(task) THEN
                PERFORM bikesched_add_to_inbox('group', ARRAY[bytea '']);
                RETURN;
            END IF;
            SELECT * INTO task FROM bikesched_regroupings r WHERE r.name = task.name;
        END IF;
        SELECT count(*) AS count, array_agg(id) FILTER (WHERE unused_permit AND task.stricter) AS revoked,
               array_agg(group_digest) FILTER (WHERE gate IN ('group', 'rate')) AS groups,
               array_agg(id) FILTER (WHERE misplaced AND NOT (unused_permit AND task.stricter)) AS misplaced,
               array_agg(id) FILTER (WHERE retrying AND task.stricter) AS retries,
               max(queue) AS queue, (array_agg(created_at ORDER BY queue DESC, created_at DESC))[1] AS created_at
        INTO found_jobs FROM (
            SELECT j.id, j.queue, j.created_at, j.gate, j.group_digest,
                   j.group_digest IS NOT NULL AND j.gate IS NULL AND j.begun = 0 AS unused_permit,
                   j.group_digest IS NOT NULL AND j.lane IS NOT NULL AND j.new_attempt AS retrying,
                   j.group_digest IS NOT NULL AND bikesched_is_group_lane(j.lane)
                       <> (SELECT h.fair FROM bikesched_handlers h WHERE h.name = task.name) AS misplaced
            FROM bikesched_jobs j
            WHERE j.state = 'scheduled' AND j.name = task.name
              AND (j.queue, j.created_at) > (task.queue, task.created_at)
            ORDER BY j.queue, j.created_at FETCH FIRST (budget) ROWS WITH TIES) batch;
        PERFORM bikesched_add_to_inbox('revoke', NULL, bikesched_revoke_permits(found_jobs.revoked));
        PERFORM bikesched_add_to_inbox('group', found_jobs.groups);
        PERFORM bikesched_move_to_own_lanes(found_jobs.misplaced);
        -- Enqueued again, the new attempts that are due wait for their groups' rates.
        PERFORM bikesched_enqueue(ARRAY(SELECT j.id FROM bikesched_jobs j WHERE j.id = ANY (found_jobs.retries)
                                          AND num_nonnulls(j.node_id, j.awaiting, j.ended_at) = 0 FOR NO KEY UPDATE SKIP LOCKED));
        budget := budget - found_jobs.count;
        IF budget <= 0 THEN
            UPDATE bikesched_regroupings r SET queue = found_jobs.queue, created_at = found_jobs.created_at
            WHERE r.name = task.name;
            PERFORM bikesched_add_to_inbox('group', ARRAY[bytea '']);
            RETURN;
        END IF;
        DELETE FROM bikesched_regroupings r WHERE r.name = task.name;
        PERFORM bikesched_notify(E'room\n' || task.name) WHERE task.stricter;
    END LOOP;
END $$;

-- Stores what a starting node declares for its handlers: a JSON array of rows of bikesched_handlers.
CREATE OR REPLACE FUNCTION bikesched_declare_handlers(declared text) RETURNS void LANGUAGE plpgsql :settings AS $$
BEGIN
    -- A node that changes nothing need not wait for grants in progress to start.
    IF NOT EXISTS (SELECT * FROM jsonb_populate_recordset(NULL::bikesched_handlers, declared::jsonb)
                   EXCEPT TABLE bikesched_handlers) THEN
        RETURN;
    END IF;
    PERFORM bikesched_lock_all_permits();
    -- If a handler's row is locked, give up the advisory lock at once. The node tries again.
    PERFORM set_config('lock_timeout', '5ms', true);
    WITH changed AS (
        SELECT new.*, old.name IS NULL AS unknown, old.group_concurrency AS old_concurrency, old.fair AS was_fair,
               (old.group_rate_count, old.group_rate_per) IS DISTINCT FROM (new.group_rate_count, new.group_rate_per)
               AS rate_changed
        FROM jsonb_populate_recordset(NULL::bikesched_handlers, declared::jsonb) new
        LEFT JOIN bikesched_handlers old ON old.name = new.name
        WHERE old IS DISTINCT FROM new
    ), regrouped AS (
        INSERT INTO bikesched_regroupings AS r (name, finding_groups, stricter)
        SELECT name, fair AND was_fair IS NOT TRUE,
                     NOT unknown AND (rate_changed AND group_rate_count IS NOT NULL
                                      OR least(old_concurrency, group_concurrency) IS DISTINCT FROM old_concurrency)
        FROM changed WHERE unknown OR rate_changed OR old_concurrency IS DISTINCT FROM group_concurrency
                           OR fair <> was_fair
        ON CONFLICT (name) DO UPDATE
        SET stricter = r.stricter OR excluded.stricter, finding_groups = excluded.finding_groups,
            queue = DEFAULT, created_at = DEFAULT
    )
    INSERT INTO bikesched_handlers
    SELECT name, queue, priority, concurrency, rate_count, rate_per, group_concurrency, group_rate_count, group_rate_per,
           fair
    FROM changed
    ON CONFLICT (name) DO UPDATE
    SET queue = excluded.queue, priority = excluded.priority, concurrency = excluded.concurrency,
        rate_count = excluded.rate_count, rate_per = excluded.rate_per, group_concurrency = excluded.group_concurrency,
        group_rate_count = excluded.group_rate_count, group_rate_per = excluded.group_rate_per,
        fair = excluded.fair;
    IF FOUND THEN
        -- A fair name with no group limit starts jobs that have no `changed_in`, which its groups' bookmarks miss.
        DELETE FROM bikesched_bookmarks b WHERE b.job_ids IS NOT NULL AND length(b.subject) = 16
          AND EXISTS (SELECT FROM bikesched_regroupings r WHERE r.stricter);
        PERFORM bikesched_regroup(), bikesched_notify('poll');
        -- Wait for claims in progress. They have not seen these limits, so a bookmark would miss their jobs.
        PERFORM set_config('lock_timeout', '0', true);
        PERFORM bikesched_lock('claims');
    END IF;
END $$;
