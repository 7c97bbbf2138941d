-- The scans that are repeated for every job, each of which resumes from a bookmark if it has one: see bookmarks.sql.
-- `ORDER BY changed_in` makes the planner choose the index on that column.

-- The oldest entries of the inbox.
CREATE OR REPLACE FUNCTION bikesched_next_inbox_entries(batch integer) RETURNS tid[] LANGUAGE plpgsql AS $$
DECLARE
    most_named CONSTANT integer := 16;
    seen pg_snapshot := pg_current_snapshot();
    saved bikesched_bookmarks := bikesched_bookmark('inbox');
    reads bigint := bikesched_index_reads('bikesched_inbox_pkey');
    entries tid[];
    added_in xid8[];
    resume_at xid8;
BEGIN
    SELECT coalesce(array_agg(ctid), '{}'), array_agg(changed_in) INTO entries, added_in FROM (
        SELECT i.* FROM bikesched_unseen(saved) u CROSS JOIN LATERAL (
            SELECT i.ctid, i.changed_in FROM bikesched_inbox i WHERE i.changed_in BETWEEN u.low AND u.high
            ORDER BY i.changed_in, i.id LIMIT batch) i
        LIMIT batch) entry;
    -- Every scan passes the deleted entries of the batch before, which are about as many again.
    IF bikesched_is_wasteful(bikesched_index_reads('bikesched_inbox_pkey') - reads, 2 * cardinality(entries)) THEN
        IF cardinality(entries) = batch THEN  -- what the scan did not reach is still to be read
            resume_at := greatest(added_in[batch], saved.unseen_from);
            added_in := added_in || ARRAY(SELECT xid FROM unnest(saved.unseen) xid WHERE xid > added_in[batch]);
        END IF;
        -- The first entries may be locked for long. Naming their transactions lets the bookmark move on past them.
        added_in := ARRAY(SELECT DISTINCT unnest(added_in) ORDER BY 1 LIMIT most_named + 1);
        PERFORM bikesched_save_bookmark(saved, seen, least(resume_at, added_in[most_named + 1]), again => added_in);
    END IF;
    RETURN entries;
END $$;

-- The earliest timer, if one is due within a minute. Waits that ended early leave dead entries in the future, so the
-- scan goes no further.
CREATE OR REPLACE FUNCTION bikesched_first_timer(OUT due_at timestamptz, OUT job_id uuid) LANGUAGE plpgsql AS $$
DECLARE
    seen pg_snapshot := pg_current_snapshot();
    saved bikesched_bookmarks := bikesched_bookmark('timers');
    horizon timestamptz := bikesched_now() + interval '1 minute';
    reads bigint := bikesched_index_reads('bikesched_jobs_wake_times')
                  + bikesched_index_reads('bikesched_jobs_timer_changes');
BEGIN
    SELECT * INTO due_at, job_id FROM (
        (SELECT j.wake_at, j.id FROM bikesched_jobs j
         WHERE (j.wake_at, j.id) >= (coalesce(saved.due_at, '-infinity'), coalesce(saved.job_id, bikesched_lowest_id()))
           AND j.wake_at <= horizon
         ORDER BY j.wake_at, j.id LIMIT 1)
        UNION ALL
        SELECT j.* FROM bikesched_unseen(saved) u CROSS JOIN LATERAL (
            SELECT j.wake_at, j.id FROM bikesched_jobs j
            WHERE j.wake_at IS NOT NULL AND j.changed_in BETWEEN u.low AND u.high ORDER BY j.changed_in OFFSET 0) j
        WHERE saved.version IS NOT NULL AND j.wake_at <= horizon
    ) timer ORDER BY 1, 2 LIMIT 1;
    IF bikesched_is_wasteful(bikesched_index_reads('bikesched_jobs_wake_times')
                             + bikesched_index_reads('bikesched_jobs_timer_changes') - reads, 1) THEN
        saved.due_at := coalesce(due_at, horizon);
        saved.job_id := job_id;
        PERFORM bikesched_save_bookmark(saved, seen);
    END IF;
END $$;

-- How many jobs of a name with a concurrency limit are running.
CREATE OR REPLACE FUNCTION bikesched_count_running(job_name text) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    seen pg_snapshot := pg_current_snapshot();
    -- Claims set `changed_in` only while the name has a limit, so each version of its limits has its own bookmark.
    saved bikesched_bookmarks := bikesched_bookmark(bikesched_digest(
        job_name, E'\trunning ' || (SELECT h.xmin FROM bikesched_handlers h WHERE h.name = job_name)));
    index text := CASE WHEN saved.version IS NULL THEN 'bikesched_jobs_shelves'
                       ELSE 'bikesched_jobs_running_changes' END;
    reads bigint := bikesched_index_reads(index);
BEGIN
    IF saved.version IS NULL THEN
        saved.job_ids := ARRAY(SELECT j.id FROM bikesched_jobs j WHERE j.state = 'running' AND j.name = job_name);
        reads := reads + cardinality(saved.job_ids);
    ELSE
        saved.job_ids := ARRAY(
            SELECT j.id FROM bikesched_jobs_by_id(saved.job_ids) j WHERE j.node_id IS NOT NULL
            UNION
            SELECT j.id FROM bikesched_unseen(saved) u, bikesched_claimed_in(job_name, u.low, u.high) j);
    END IF;
    IF bikesched_is_wasteful(bikesched_index_reads(index) - reads, 0) THEN
        PERFORM bikesched_save_bookmark(saved, seen);
    END IF;
    RETURN cardinality(saved.job_ids);
END $$;

-- The running jobs of a limited name that these transactions claimed.
CREATE OR REPLACE FUNCTION bikesched_claimed_in(job_name text, low xid8, high xid8) RETURNS SETOF bikesched_jobs
LANGUAGE sql STABLE AS $$
    SELECT * FROM bikesched_jobs j WHERE j.node_id IS NOT NULL AND j.name = job_name
    AND j.changed_in BETWEEN low AND high ORDER BY j.changed_in OFFSET 0
$$;

CREATE OR REPLACE FUNCTION bikesched_jobs_by_id(ids uuid[]) RETURNS SETOF bikesched_jobs LANGUAGE sql STABLE AS $$
    SELECT j.* FROM unnest(ids) AS given (id)
    CROSS JOIN LATERAL (SELECT * FROM bikesched_jobs j WHERE j.id = given.id LIMIT 1) j
$$;

CREATE OR REPLACE FUNCTION bikesched_lowest_id() RETURNS uuid
IMMUTABLE RETURN uuid '00000000-0000-0000-0000-000000000000';

-- Locks the next children that a map holds back, as many as its `parallelism` has room for. Also returns that room.
CREATE OR REPLACE FUNCTION bikesched_next_children(
    parent uuid, step text, parallelism integer, OUT capacity integer, OUT ids uuid[]
) LANGUAGE plpgsql AS $$
DECLARE
    seen pg_snapshot := pg_current_snapshot();
    saved bikesched_bookmarks := bikesched_bookmark(bikesched_digest(parent::text, E'\t' || step));
    reads bigint := bikesched_index_reads('bikesched_jobs_child_changes');
BEGIN
    IF saved.version IS NULL THEN
        saved.position := 0;
        saved.job_ids := ARRAY(SELECT c.id FROM bikesched_children(parent, step, 'live') c);
        reads := reads + cardinality(saved.job_ids);
    ELSE
        saved.position := least(saved.position, (
            SELECT min(c.position) FROM bikesched_changed_children(parent, step, 'held', saved) c));
        saved.job_ids := ARRAY(
            SELECT c.id FROM bikesched_jobs_by_id(saved.job_ids) c
            WHERE bikesched_child_status(c.state, c.gate, c.detached) = 'live'
            UNION SELECT c.id FROM bikesched_changed_children(parent, step, 'live', saved) c);
    END IF;
    capacity := parallelism - cardinality(saved.job_ids);
    ids := ARRAY(SELECT c.id FROM bikesched_jobs c
                 WHERE c.parent_id = parent AND c.parent_step = step AND c.gate = 'map' AND c.position >= saved.position
                 ORDER BY c.position LIMIT greatest(capacity, 0) FOR NO KEY UPDATE SKIP LOCKED);
    IF bikesched_is_wasteful(bikesched_index_reads('bikesched_jobs_child_changes') - reads, 0) THEN
        SELECT c.position INTO saved.position FROM bikesched_jobs c
        WHERE c.parent_id = parent AND c.parent_step = step AND c.gate = 'map' AND c.position >= saved.position
        ORDER BY c.position LIMIT 1;
        saved.position := coalesce(saved.position, :max_int);
        PERFORM bikesched_save_bookmark(saved, seen);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION bikesched_children(parent uuid, step text, status text) RETURNS SETOF bikesched_jobs
LANGUAGE sql STABLE AS $$
    SELECT * FROM bikesched_jobs c
    WHERE c.parent_id = parent AND c.parent_step = step AND bikesched_child_status(c.state, c.gate, c.detached) = status
$$;

CREATE OR REPLACE FUNCTION bikesched_changed_children(parent uuid, step text, status text, saved bikesched_bookmarks)
RETURNS SETOF bikesched_jobs LANGUAGE sql STABLE AS $$
    SELECT c.* FROM bikesched_unseen(saved) u CROSS JOIN LATERAL (
        SELECT * FROM bikesched_children(parent, step, status) c WHERE c.changed_in BETWEEN u.low AND u.high OFFSET 0) c
$$;
