-- Deleting what has been kept long enough, in small batches.

-- The retention in force: the longest among the live nodes, in seconds, where NULL is for ever.
-- A declared name that no live node handles may have been retired, or its nodes, which may keep jobs longer, may just
-- be down. While that is uncertain, `only_names` lists the handled names, and only their jobs may be deleted. It is
-- uncertain until some node with handlers has been up for an hour, and for an hour after the exit of a node that
-- handled such a name with a longer retention, since that node may be restarting.
CREATE OR REPLACE FUNCTION bikesched_retention(
    OUT keep double precision, OUT keep_failed double precision, OUT only_names text[]
)
LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    established boolean;
    handled text[];
BEGIN
    SELECT CASE WHEN every(n.retention IS NOT NULL) THEN max(n.retention) END,
           CASE WHEN every(n.failed_retention IS NOT NULL) THEN max(n.failed_retention) END,
           bool_or(n.handlers <> '{}' AND n.started_at < clock_timestamp() - interval '1 hour')
    INTO keep, keep_failed, established FROM bikesched_nodes n WHERE NOT n.dead;
    handled := ARRAY(SELECT DISTINCT unnest(n.handlers) FROM bikesched_nodes n WHERE NOT n.dead);
    IF NOT established AND EXISTS (SELECT FROM bikesched_handlers h WHERE h.name <> ALL (handled)) OR EXISTS (
        SELECT FROM bikesched_nodes n
        WHERE n.dead AND n.expires_at > clock_timestamp() - interval '1 hour' AND NOT n.handlers <@ handled
          AND (coalesce(n.retention, 'Infinity') > keep OR coalesce(n.failed_retention, 'Infinity') > keep_failed)
    ) THEN
        only_names := handled;
    END IF;
END $$;

-- The buckets of a state: each name and queue that has jobs in it, with the oldest one's creation time. It takes one
-- index lookup for each bucket.
CREATE OR REPLACE FUNCTION bikesched_buckets(wanted text) RETURNS TABLE (name text, queue text, oldest timestamptz)
LANGUAGE plpgsql STABLE :settings AS $$
BEGIN
    name := '';
    LOOP
        SELECT j.name, j.queue, j.created_at INTO name, queue, oldest FROM bikesched_jobs j
        WHERE j.state = wanted AND j.name > bikesched_buckets.name ORDER BY j.name, j.queue, j.created_at LIMIT 1;
        EXIT WHEN NOT FOUND;
        DECLARE
            next record;
        BEGIN
            LOOP
                RETURN NEXT;
                SELECT j.queue, j.created_at INTO next FROM bikesched_jobs j
                WHERE j.state = wanted AND j.name = bikesched_buckets.name AND j.queue > bikesched_buckets.queue
                ORDER BY j.queue, j.created_at LIMIT 1;
                EXIT WHEN NOT FOUND;
                queue := next.queue;
                oldest := next.created_at;
            END LOOP;
        END;
    END LOOP;
END $$;

-- Deletes a batch of one bucket's expired jobs, created at `since` or later. Returns the next `since`, or NULL at the
-- end.
CREATE OR REPLACE FUNCTION bikesched_expire_jobs(
    bucket_state text, bucket_name text, bucket_queue text, keep double precision, since timestamptz,
    batch integer DEFAULT 1000
) RETURNS timestamptz LANGUAGE plpgsql :settings AS $$
DECLARE
    cutoff timestamptz := bikesched_after(bikesched_now(), -keep);
    reached timestamptz;
    expired record;
    left_out uuid[];
    -- Jobs that must be kept may fill the bucket, so one call looks at a limited number.
    edge timestamptz := (
        SELECT j.created_at FROM bikesched_jobs j
        WHERE j.state = bucket_state AND j.name = bucket_name AND j.queue = bucket_queue
          AND j.created_at BETWEEN since AND cutoff ORDER BY j.created_at OFFSET 10 * batch LIMIT 1);
BEGIN
    SELECT array_agg(id) AS ids, array_agg(size) AS sizes, array_agg(created_at) AS times INTO expired FROM (
        SELECT j.id, j.created_at, octet_length(j.payload)::bigint + coalesce(octet_length(j.result), 0) AS size
        FROM bikesched_jobs j
        WHERE j.state = bucket_state AND j.name = bucket_name AND j.queue = bucket_queue
          AND j.created_at BETWEEN since AND coalesce(edge, cutoff) AND j.ended_at <= cutoff
          -- A parent needs its children for as long as it can run, or be retried.
          AND (j.parent_id IS NULL OR bikesched_is_before_restart(j.parent_step)
               OR (SELECT p.state <> 'succeeded' OR p.ended_at > cutoff FROM bikesched_jobs p
                   WHERE p.id = j.parent_id) IS NOT TRUE)
        ORDER BY j.created_at LIMIT batch FOR UPDATE SKIP LOCKED) oldest;
    left_out := bikesched_overflow(expired.ids, expired.sizes);
    PERFORM bikesched_delete_unlocked(bikesched_without(expired.ids, left_out));
    reached := expired.times[coalesce(array_position(expired.ids, left_out[1]), batch)];
    -- If locks keep the oldest job, go past it. What is passed over goes in a later round.
    IF reached = since AND (SELECT true FROM bikesched_jobs j WHERE j.id = expired.ids[1]) THEN
        reached := since + interval '1 microsecond';
    END IF;
    RETURN coalesce(reached, edge + interval '1 microsecond');
END $$;

-- Deletes a batch of everything but jobs. Returns whether there may be more.
CREATE OR REPLACE FUNCTION bikesched_expire_rest(batch integer DEFAULT 1000)
RETURNS boolean LANGUAGE plpgsql :settings AS $$
DECLARE
    moment timestamptz := bikesched_now();
    -- Events have no job name, so while any name's retention is uncertain they expire only by their ttl.
    cutoff timestamptz := (SELECT bikesched_after(moment, -keep) FROM bikesched_retention() WHERE only_names IS NULL);
    oldest_unfinished timestamptz;
    deleted integer;
    undone integer := bikesched_finish_deletions(batch);
    more_messages boolean := bikesched_expire_messages(batch, cutoff);
BEGIN
    IF (SELECT e.published_at FROM bikesched_events e ORDER BY e.published_at AT TIME ZONE 'UTC' LIMIT 1) <= cutoff THEN
        -- An event that came after a job can have an earlier time, by as much as the clock has been set back.
        SELECT min(oldest) - coalesce((SELECT max(s.set_back) FROM bikesched_clock_steps s), '0') INTO oldest_unfinished
        FROM unnest(array_remove(:job_states::text[], 'succeeded')) state, bikesched_buckets(state);
    END IF;
    WITH past_ttl AS (
        SELECT e.ctid FROM bikesched_events e WHERE e.expires_at <= moment ORDER BY e.expires_at
        LIMIT batch FOR UPDATE SKIP LOCKED
    ), past_retention AS (
        -- Keep each event that a live job, or one that is retried, could still take: see bikesched_why_ineligible.
        SELECT e.ctid FROM bikesched_events e
        WHERE e.published_at AT TIME ZONE 'UTC' <= least(cutoff, oldest_unfinished) AT TIME ZONE 'UTC'
          AND cutoff IS NOT NULL
          AND (oldest_unfinished IS NULL OR e.published_at < bikesched_earliest_event(NULL, oldest_unfinished)
               OR e.taken_at < oldest_unfinished)
        ORDER BY e.published_at AT TIME ZONE 'UTC' LIMIT batch FOR UPDATE SKIP LOCKED
    ), events AS (
        DELETE FROM bikesched_events WHERE ctid = ANY (ARRAY(TABLE past_ttl UNION ALL TABLE past_retention)) RETURNING 1
    ), history AS (
        DELETE FROM bikesched_history WHERE ctid = ANY (ARRAY(
            SELECT h.ctid FROM bikesched_history h WHERE h.expires_at <= moment ORDER BY h.expires_at
            LIMIT batch FOR UPDATE SKIP LOCKED)) RETURNING 1
    ), starts AS (
        DELETE FROM bikesched_starts WHERE ctid = ANY (ARRAY(
            SELECT s.ctid FROM bikesched_starts s WHERE s.expires_at <= (SELECT bikesched_steady_earliest())
            ORDER BY s.expires_at
            LIMIT batch FOR UPDATE SKIP LOCKED)) RETURNING 1
    ), activity AS (
        DELETE FROM bikesched_activity WHERE ctid = ANY (ARRAY(
            SELECT a.ctid FROM bikesched_activity a WHERE a.at < now() - interval '1 day' ORDER BY a.at
            LIMIT batch FOR UPDATE SKIP LOCKED)) RETURNING 1
    ), name_activity AS (
        DELETE FROM bikesched_name_activity WHERE ctid = ANY (ARRAY(
            SELECT a.ctid FROM bikesched_name_activity a WHERE a.at < now() - interval '1 day' ORDER BY a.at
            LIMIT batch FOR UPDATE SKIP LOCKED)) RETURNING 1
    ), audit AS (
        DELETE FROM bikesched_audit WHERE ctid = ANY (ARRAY(
            SELECT a.ctid FROM bikesched_audit a WHERE a.at < moment - interval '1 year' ORDER BY a.at
            LIMIT batch FOR UPDATE SKIP LOCKED)) RETURNING 1
    ), selections AS (
        DELETE FROM bikesched_selections WHERE ctid = ANY (ARRAY(
            SELECT s.ctid FROM bikesched_selections s WHERE s.at < moment - interval '1 day' FOR UPDATE SKIP LOCKED))
    ), nodes AS (
        DELETE FROM bikesched_nodes WHERE id IN (
            SELECT n.id FROM bikesched_nodes n WHERE n.dead AND n.expires_at < now() - interval '1 hour'
            FOR UPDATE SKIP LOCKED)
    ), beats AS (
        DELETE FROM bikesched_beats WHERE ctid = ANY (ARRAY(
            SELECT b.ctid FROM bikesched_beats b WHERE b.node_id NOT IN (SELECT n.id FROM bikesched_nodes n)
            FOR UPDATE SKIP LOCKED))
    )
    SELECT count(*) INTO deleted
    FROM (TABLE events UNION ALL TABLE history UNION ALL TABLE starts UNION ALL TABLE activity
          UNION ALL TABLE name_activity UNION ALL TABLE audit) all_rows;
    RETURN deleted + bikesched_expire_budgets(batch) + bikesched_expire_threads(batch)
        + bikesched_tidy_turns(batch) + bikesched_expire_bookmarks(batch) >= batch OR undone > 0 OR more_messages;
END $$;
