-- The scans for the permits of groups and unique keys, which resume from bookmarks: see bookmarks.sql.

-- Where to look for a group's jobs: no job that waits for a permit sorts before (due_at, created_at, job_id), and all
-- that hold one are among `job_ids`, unless that is NULL. A group's bookmark has the group's digest as its subject.
CREATE OR REPLACE FUNCTION bikesched_group_bookmark(digest bytea) RETURNS bikesched_bookmarks
LANGUAGE plpgsql STABLE AS $$
DECLARE
    saved bikesched_bookmarks := bikesched_bookmark(digest);
BEGIN
    IF saved.version IS NULL THEN
        RETURN saved;
    END IF;
    WITH changed AS (
        SELECT j.* FROM bikesched_unseen(saved) u CROSS JOIN LATERAL (
            SELECT j.run_at, j.created_at, j.id, j.gate FROM bikesched_jobs j
            WHERE j.group_digest = digest AND j.ended_at IS NULL AND j.changed_in BETWEEN u.low AND u.high
            ORDER BY j.changed_in OFFSET 0) j
    )
    SELECT *, CASE WHEN saved.job_ids IS NOT NULL
                   THEN ARRAY(SELECT unnest(saved.job_ids) UNION SELECT c.id FROM changed c WHERE c.gate IS NULL) END
    INTO saved.due_at, saved.created_at, saved.job_id, saved.job_ids
    FROM (SELECT saved.due_at, saved.created_at, saved.job_id
          UNION ALL SELECT c.run_at, c.created_at, c.id FROM changed c WHERE c.gate = 'group'
          ORDER BY 1, 2, 3 LIMIT 1) first;
    RETURN saved;
END $$;

-- Whether the scans for permits need bookmarks. Permits are granted through the inbox, so it then has one too.
CREATE OR REPLACE FUNCTION bikesched_permits_need_bookmarks() RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT (bikesched_bookmark('inbox')).version IS NOT NULL
$$;

-- The bookmarks of these groups. Where none is needed, it saves looking for each.
CREATE OR REPLACE FUNCTION bikesched_group_bookmarks(groups bytea[]) RETURNS SETOF bikesched_bookmarks
LANGUAGE plpgsql STABLE ROWS 10 AS $$
DECLARE
    needed boolean := bikesched_permits_need_bookmarks();
    blank bikesched_bookmarks;
BEGIN
    FOREACH blank.subject IN ARRAY groups LOOP
        RETURN NEXT CASE WHEN needed THEN bikesched_group_bookmark(blank.subject) ELSE blank END;
    END LOOP;
END $$;

-- A group's due jobs that wait for a permit, in the order in which they get one. `latest` is what
-- bikesched_due_in_future returns.
CREATE OR REPLACE FUNCTION bikesched_permit_waiters(
    saved bikesched_bookmarks, moment timestamptz, latest timestamptz DEFAULT NULL
) RETURNS SETOF bikesched_jobs LANGUAGE sql STABLE AS $$
    SELECT * FROM bikesched_jobs j
    WHERE j.group_digest = saved.subject AND j.ended_at IS NULL AND j.gate = 'group'
      AND j.run_at <= coalesce(latest, moment) AND (j.run_at <= moment OR j.wake_at IS DISTINCT FROM j.run_at)
      AND (j.run_at, j.created_at, j.id) >= (
          coalesce(saved.due_at, '-infinity'), coalesce(saved.created_at, '-infinity'),
          coalesce(saved.job_id, bikesched_lowest_id()))
    ORDER BY j.run_at, j.created_at, j.id
$$;

-- A group's jobs that hold a permit. It is `unused` if the job has yet to start an attempt that rates count.
CREATE OR REPLACE FUNCTION bikesched_permit_holders(saved bikesched_bookmarks)
RETURNS TABLE (id uuid, unused boolean, run_at timestamptz) LANGUAGE sql STABLE AS $$
    SELECT j.id, j.begun = 0 AND j.node_id IS NULL OR j.new_attempt AND j.lane IS NOT NULL, j.run_at FROM (
        SELECT * FROM bikesched_jobs j WHERE j.group_digest = saved.subject AND saved.job_ids IS NULL
        UNION ALL SELECT * FROM bikesched_jobs_by_id(saved.job_ids) WHERE saved.job_ids IS NOT NULL) j
    WHERE j.ended_at IS NULL AND j.gate IS NULL
$$;

CREATE OR REPLACE FUNCTION bikesched_group_reads() RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    RETURN bikesched_index_reads('bikesched_jobs_groups') + bikesched_index_reads('bikesched_jobs_group_changes');
END $$;

-- Saves new bookmarks for these groups, if granting that many permits took too many index `reads`.
CREATE OR REPLACE FUNCTION bikesched_bookmark_groups(groups bytea[], reads bigint, granted integer)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    most_holders CONSTANT integer := 1000;
    seen pg_snapshot := pg_current_snapshot();
    digest bytea;
    saved bikesched_bookmarks;
    first_waiter record;
BEGIN
    IF NOT bikesched_is_wasteful((reads - granted) / greatest(cardinality(groups), 1), 0)
       OR NOT bikesched_vacuum_is_held_back()
    THEN
        RETURN;
    END IF;
    FOREACH digest IN ARRAY groups LOOP
        saved := bikesched_group_bookmark(digest);
        SELECT j.run_at, j.created_at, j.id INTO first_waiter
        FROM bikesched_permit_waiters(saved, 'infinity') j LIMIT 1;
        saved.due_at := coalesce(first_waiter.run_at, 'infinity');
        saved.created_at := coalesce(first_waiter.created_at, 'infinity');
        saved.job_id := coalesce(first_waiter.id, bikesched_lowest_id());
        saved.job_ids := ARRAY(SELECT j.id FROM bikesched_permit_holders(saved) j LIMIT most_holders + 1);
        IF cardinality(saved.job_ids) > most_holders THEN
            saved.job_ids := NULL;
        END IF;
        PERFORM bikesched_save_bookmark(saved, seen);
    END LOOP;
END $$;

-- The due times with which to enqueue jobs that have just been given a permit, or NULL to keep theirs.
-- Such a job was due long ago, so it would move its lane's cursor back over the dead entries of other groups and maps.
-- While vacuum is held back, it therefore goes behind the last job of its name that was given a permit.
CREATE OR REPLACE FUNCTION bikesched_due_after_last_permit(ids uuid[]) RETURNS timestamptz[] LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := bikesched_now();
    due timestamptz[];
    named record;
    saved bikesched_bookmarks;
    n integer;
BEGIN
    IF cardinality(ids) = 0 OR NOT bikesched_permits_need_bookmarks() THEN
        RETURN NULL;
    END IF;
    due := array_fill(NULL::timestamptz, ARRAY[cardinality(ids)]);
    FOR named IN
        SELECT j.name, array_agg(given.n ORDER BY j.run_at, j.created_at, j.id) AS positions, max(j.run_at) AS latest
        FROM unnest(ids) WITH ORDINALITY AS given (id, n), bikesched_jobs_by_id(ARRAY[given.id]) j
        WHERE j.run_at <= moment GROUP BY j.name
    LOOP
        -- Two grants that began at the same bookmark could put a later job before one that still has its permit.
        PERFORM bikesched_lock('last permit')
        WHERE NOT EXISTS (SELECT FROM bikesched_handlers h WHERE h.name = named.name AND h.group_concurrency = 1);
        saved := bikesched_bookmark(bikesched_digest(named.name, E'\tlast permit'));
        saved.due_at := greatest(saved.due_at, named.latest);
        FOREACH n IN ARRAY named.positions LOOP
            saved.due_at := least(saved.due_at + interval '1 microsecond', moment);
            due[n] := saved.due_at;
        END LOOP;
        PERFORM bikesched_save_bookmark(saved, pg_current_snapshot());
    END LOOP;
    RETURN due;
END $$;

-- The live jobs of a unique key. With a bookmark, they are those that it names and those that have changed since.
CREATE OR REPLACE FUNCTION bikesched_jobs_with_key(digest bytea) RETURNS SETOF bikesched_jobs LANGUAGE sql STABLE AS $$
    SELECT j.* FROM bikesched_bookmark(digest || bytea 'unique') saved CROSS JOIN LATERAL (
        SELECT * FROM bikesched_jobs j WHERE j.unique_digest = digest AND j.ended_at IS NULL AND saved.version IS NULL
        UNION ALL
        SELECT * FROM bikesched_jobs_by_id(saved.job_ids) j
        WHERE j.ended_at IS NULL AND saved.version IS NOT NULL
          AND (j.changed_in >= saved.unseen_from OR j.changed_in = ANY (saved.unseen)) IS NOT TRUE
        UNION ALL
        SELECT j.* FROM bikesched_unseen(saved) u CROSS JOIN LATERAL (
            SELECT * FROM bikesched_jobs j
            WHERE j.unique_digest = digest AND j.ended_at IS NULL AND j.changed_in BETWEEN u.low AND u.high OFFSET 0) j
        WHERE saved.version IS NOT NULL) j
$$;

-- Saves new bookmarks for these unique keys, if merging that many jobs took too many index `reads`.
CREATE OR REPLACE FUNCTION bikesched_bookmark_keys(digests bytea[], reads bigint, merged integer)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    seen pg_snapshot := pg_current_snapshot();
    digest bytea;
    saved bikesched_bookmarks;
BEGIN
    -- A key is scanned about four times for each job, and `reads` is mostly of one scan.
    IF bikesched_is_wasteful(4 * (reads - 4 * merged) / greatest(cardinality(digests), 1), 0)
       AND bikesched_vacuum_is_held_back()
    THEN
        FOREACH digest IN ARRAY digests LOOP
            saved := bikesched_bookmark(digest || bytea 'unique');
            saved.job_ids := ARRAY(SELECT j.id FROM bikesched_jobs_with_key(digest) j);
            PERFORM bikesched_save_bookmark(saved, seen);
        END LOOP;
    END IF;
END $$;
