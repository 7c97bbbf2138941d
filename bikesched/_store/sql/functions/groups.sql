-- Jobs that take turns in a group, and the declared limits that decide how many turns there are.
-- All of this runs under the lock 'turns', so that no turn is given twice.
-- A live job of a group that is at no gate holds a turn, through its waits and retries too.

-- Opens the gate for the next due jobs of these groups. Returns the groups that have more to open than one batch.
CREATE OR REPLACE FUNCTION bikesched_grant_permits(groups bytea[]) RETURNS bytea[] LANGUAGE plpgsql :settings AS $$
DECLARE
    moment timestamptz := bikesched_now();
    batch integer := greatest(2000 / cardinality(groups), 1);
    granted uuid[];
    unfinished bytea[];
    timed uuid[];
    times timestamptz[];
BEGIN
    IF bytea '' = ANY (groups) THEN
        PERFORM bikesched_regroup();
    END IF;
    -- A name with no row in bikesched_handlers gets no turns, as its limits are not known yet.
    WITH allowed AS MATERIALIZED (
        SELECT digest, head.id AS head, rate.free_at,
               h.group_concurrency - held.turns AS by_concurrency, rate.room - unused.turns AS by_rate
        FROM unnest(groups) AS digest
        CROSS JOIN LATERAL (SELECT * FROM bikesched_permit_waiters(digest, moment) LIMIT 1) head
        JOIN bikesched_handlers h ON h.name = ANY (ARRAY[head.name])
        -- Counted no further than the limit, and for a rate without those that sleep: a million may have their turn.
        CROSS JOIN LATERAL (SELECT count(*) AS turns FROM (
            SELECT FROM bikesched_permit_holders(digest) LIMIT coalesce(h.group_concurrency, 0)) counted) held
        CROSS JOIN LATERAL (SELECT count(*) AS turns FROM (
            SELECT FROM bikesched_permit_holders(digest) j WHERE j.run_at <= moment AND j.unused
            LIMIT coalesce(h.group_rate_count, 0)) counted) unused
        LEFT JOIN LATERAL (SELECT * FROM bikesched_rate_room(digest, h.group_rate_count, h.group_rate_per, moment)
                           WHERE h.group_rate_count IS NOT NULL OFFSET 0) rate ON true
    ), next AS (
        SELECT job.id FROM allowed CROSS JOIN LATERAL (
            SELECT * FROM bikesched_permit_waiters(digest, moment) LIMIT greatest(least(batch, by_concurrency, by_rate), 0)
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

-- For a node that has just ended these jobs: their groups' next ones can then compete in the claim that follows.
CREATE OR REPLACE FUNCTION bikesched_pass_permits(ended uuid[]) RETURNS void LANGUAGE plpgsql STRICT :settings AS $$
DECLARE
    groups bytea[] := ARRAY(SELECT DISTINCT j.group_digest FROM bikesched_jobs j WHERE j.id = ANY (ended));
BEGIN
    PERFORM bikesched_lock('turns');
    PERFORM bikesched_grant_permits(groups) WHERE cardinality(groups) > 0;  -- the inbox sees to what that leaves
END $$;

CREATE OR REPLACE FUNCTION bikesched_permit_waiters(digest bytea, moment timestamptz) RETURNS TABLE (id uuid, name text)
LANGUAGE sql STABLE AS $$
    SELECT j.id, j.name FROM bikesched_jobs j
    WHERE j.group_digest = digest AND j.ended_at IS NULL AND j.gate = 'group' AND j.run_at <= moment
    ORDER BY j.run_at, j.created_at, j.id
$$;

CREATE OR REPLACE FUNCTION bikesched_permit_holders(digest bytea) RETURNS TABLE (unused boolean, run_at timestamptz)
LANGUAGE sql STABLE AS $$
    SELECT j.begun = 0 AND j.node_id IS NULL, j.run_at FROM bikesched_jobs j
    WHERE j.group_digest = digest AND j.ended_at IS NULL AND j.gate IS NULL
$$;

-- Has a batch of those jobs' groups looked at anew. If more are left, the empty digest in the inbox leads back here.
CREATE OR REPLACE FUNCTION bikesched_regroup() RETURNS void LANGUAGE plpgsql :settings AS $$
DECLARE
    budget integer := 2000;
    task bikesched_regroupings;
    found_jobs record;
BEGIN
    FOR task IN SELECT * FROM bikesched_regroupings r ORDER BY r.name LOOP
        SELECT count(*) AS count, array_agg(id) FILTER (WHERE unused_turn AND task.stricter) AS revoked,
               array_agg(group_digest) FILTER (WHERE gate = 'group' OR unused_turn AND task.stricter) AS groups,
               max(queue) AS queue, (array_agg(created_at ORDER BY queue DESC, created_at DESC))[1] AS created_at
        INTO found_jobs FROM (
            SELECT j.id, j.queue, j.created_at, j.gate, j.group_digest,
                   j.group_digest IS NOT NULL AND j.gate IS NULL AND j.begun = 0 AS unused_turn
            FROM bikesched_jobs j
            WHERE j.state = 'scheduled' AND j.name = task.name
              AND (j.queue, j.created_at) > (task.queue, task.created_at)
            ORDER BY j.queue, j.created_at FETCH FIRST (budget) ROWS WITH TIES) batch;
        UPDATE bikesched_jobs j SET gate = 'group', lane = NULL WHERE j.id = ANY (ARRAY(
            SELECT j.id FROM bikesched_jobs j
            WHERE j.id = ANY (found_jobs.revoked) AND j.begun = 0 AND j.node_id IS NULL AND j.ended_at IS NULL
            ORDER BY j.id FOR NO KEY UPDATE));
        PERFORM bikesched_post('group', found_jobs.groups);
        budget := budget - found_jobs.count;
        IF budget <= 0 THEN
            UPDATE bikesched_regroupings r SET queue = found_jobs.queue, created_at = found_jobs.created_at
            WHERE r.name = task.name;
            PERFORM bikesched_post('group', ARRAY[bytea '']);
            RETURN;
        END IF;
        DELETE FROM bikesched_regroupings r WHERE r.name = task.name;
        PERFORM bikesched_notify(E'room\n' || task.name) WHERE task.stricter;
    END LOOP;
END $$;

-- Stores what a starting node declares for its handlers: a JSON array of rows of bikesched_handlers.
CREATE OR REPLACE FUNCTION bikesched_declare_handlers(declared text) RETURNS void LANGUAGE plpgsql :settings AS $$
BEGIN
    PERFORM bikesched_lock('turns');
    WITH changed AS (
        SELECT new.*, old.name IS NULL AS unknown, old.group_concurrency AS old_turns,
               (old.group_rate_count, old.group_rate_per) IS DISTINCT FROM (new.group_rate_count, new.group_rate_per)
               AS rerated
        FROM jsonb_populate_recordset(NULL::bikesched_handlers, declared::jsonb) new
        LEFT JOIN bikesched_handlers old ON old.name = new.name
        WHERE old IS DISTINCT FROM new
    ), regrouped AS (
        INSERT INTO bikesched_regroupings AS r (name, stricter)
        SELECT name, NOT unknown AND (rerated AND group_rate_count IS NOT NULL
                                      OR least(old_turns, group_concurrency) IS DISTINCT FROM old_turns)
        FROM changed WHERE unknown OR rerated OR old_turns IS DISTINCT FROM group_concurrency
        ON CONFLICT (name) DO UPDATE
        SET stricter = r.stricter OR excluded.stricter, queue = DEFAULT, created_at = DEFAULT
    )
    INSERT INTO bikesched_handlers
    SELECT name, queue, priority, concurrency, rate_count, rate_per, group_concurrency, group_rate_count, group_rate_per
    FROM changed
    ON CONFLICT (name) DO UPDATE
    SET queue = excluded.queue, priority = excluded.priority, concurrency = excluded.concurrency,
        rate_count = excluded.rate_count, rate_per = excluded.rate_per, group_concurrency = excluded.group_concurrency,
        group_rate_count = excluded.group_rate_count, group_rate_per = excluded.group_rate_per;
    IF FOUND THEN
        PERFORM bikesched_regroup(), bikesched_notify('poll');
    END IF;
END $$;
