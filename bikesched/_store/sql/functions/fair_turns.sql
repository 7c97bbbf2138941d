-- The turns of a fair name's groups: where their jobs wait, and how a group gets in line. fair_claims.sql serves them.
--
-- Each group has a *group lane* of its own beside each lane, so the claim index finds its next job. Jobs with no group
-- stay in the lane itself. bikesched_turns is the line in which the groups wait: a claim takes the turns at the front,
-- and gives each group that still has jobs a new one at the back.
--
-- A transaction that puts jobs into a group lane also adds a turn, whose cursor is no later than those jobs. So it
-- waits for no claim, and no job is missed however late it commits. A claim merges a group's turns into one.

-- It starts with a tab, so all group lanes sort before all lanes. Jobs with no group have an empty digest.
CREATE OR REPLACE FUNCTION bikesched_group_lane(lane text, priority integer, digest bytea) RETURNS text
IMMUTABLE RETURN E'\t' || lane || E'\t' || priority::text || E'\t' || encode(digest, 'base64');

CREATE OR REPLACE FUNCTION bikesched_is_group_lane(lane text) RETURNS boolean IMMUTABLE RETURN lane COLLATE "C" < E'\n';

-- What a due job's `lane` column holds. Suspects run one at a time, so they take no turns.
CREATE OR REPLACE FUNCTION bikesched_lane_for(lane text, priority integer, digest bytea, fair boolean) RETURNS text
IMMUTABLE RETURN CASE WHEN digest IS NOT NULL AND fair AND split_part(lane, E'\t', -1) <> 'suspect'
                      THEN bikesched_group_lane(lane, priority, digest) ELSE lane END;

CREATE OR REPLACE FUNCTION bikesched_fair_handlers() RETURNS SETOF bikesched_handlers LANGUAGE sql STABLE AS $$
    SELECT * FROM bikesched_handlers WHERE fair
$$;

CREATE OR REPLACE FUNCTION bikesched_has_group_limit(handler bikesched_handlers) RETURNS boolean
IMMUTABLE RETURN coalesce(handler.group_concurrency, handler.group_rate_count) IS NOT NULL;

-- A cursor that stands for a turn. It has no id, by which a node knows that the lane's groups take turns.
CREATE OR REPLACE FUNCTION bikesched_turn_cursor(priority integer, since timestamptz DEFAULT 'infinity') RETURNS bytea
IMMUTABLE RETURN substr(bikesched_sort_key(priority, since), 1, 12);

-- A sort key after those of all jobs of that priority.
CREATE OR REPLACE FUNCTION bikesched_end_of_priority(priority integer) RETURNS bytea
IMMUTABLE RETURN bikesched_sort_key(priority, 'infinity', 'ffffffff-ffff-ffff-ffff-ffffffffffff');

-- Puts a group in line for jobs that have just entered its group lane, at that sort key or after it.
CREATE OR REPLACE FUNCTION bikesched_add_turn(of_group text, priority integer, sort_key bytea)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    parts text[] := string_to_array(of_group, E'\t');
    lane text := array_to_string(parts[2:cardinality(parts) - 2], E'\t');
    lately xid8 := greatest(pg_current_xact_id()::text::bigint - 100, 0)::text::xid8;
BEGIN
    -- Replace the group's recent turns, or they would pile up while nothing is claimed. The first keeps its place.
    WITH replaced AS (
        DELETE FROM bikesched_turns WHERE ctid = ANY (ARRAY(
            SELECT t.ctid FROM bikesched_turns t WHERE t.ctid = ANY (ARRAY(
                SELECT r.ctid FROM bikesched_turns r WHERE r.group_lane = of_group AND r.changed_in >= lately
                ORDER BY r.changed_in, r.number OFFSET 1))
            FOR UPDATE SKIP LOCKED))
        RETURNING cursor
    )
    INSERT INTO bikesched_turns (lane, priority, group_digest, group_lane, cursor, since)
    VALUES (lane, priority, decode(parts[cardinality(parts)], 'base64'), of_group,
            least(sort_key, (SELECT cursor FROM replaced ORDER BY 1 LIMIT 1)), bikesched_now());
    PERFORM bikesched_notify_lane(lane, bikesched_turn_cursor(priority));
END $$;

-- The newest turn of the highest priority in each lane. It reads backwards, since dead entries gather at the front.
CREATE OR REPLACE FUNCTION bikesched_lanes_with_turns() RETURNS TABLE (lane text, priority integer, changed_in xid8)
LANGUAGE sql STABLE AS $$
    WITH RECURSIVE newest AS (
        (SELECT t.lane, t.priority, t.changed_in FROM bikesched_turns t ORDER BY 1 DESC, 2 DESC, 3 DESC LIMIT 1)
        UNION ALL
        SELECT next.* FROM newest CROSS JOIN LATERAL (
            SELECT t.lane, t.priority, t.changed_in FROM bikesched_turns t WHERE t.lane < newest.lane
            ORDER BY 1 DESC, 2 DESC, 3 DESC LIMIT 1) next
    )
    SELECT * FROM newest
$$;

-- Where the line of one lane and priority begins. See bookmarks.sql.
CREATE OR REPLACE FUNCTION bikesched_turns_bookmark(lane text, priority integer) RETURNS bikesched_bookmarks
LANGUAGE sql STABLE AS $$
    SELECT bikesched_bookmark(bikesched_digest(lane, priority::text) || bytea 'turns')
$$;

-- The turn at the front of a lane. All its columns are NULL if the lane has none.
CREATE OR REPLACE FUNCTION bikesched_first_turn(of_lane text, OUT turn bikesched_turns) LANGUAGE plpgsql STABLE AS $$
DECLARE
    highest integer := split_part(of_lane, E'\t', 3);
BEGIN
    IF abs(highest) = 100 THEN  -- the lane holds all further priorities too
        SELECT t.priority INTO highest FROM bikesched_turns t WHERE t.lane = of_lane ORDER BY t.priority DESC LIMIT 1;
    END IF;
    SELECT t.* INTO turn FROM bikesched_turns_bookmark(of_lane, highest) saved, bikesched_unseen(saved) u
    CROSS JOIN LATERAL (
        SELECT * FROM bikesched_turns t
        WHERE t.lane = of_lane AND t.priority = highest AND t.changed_in BETWEEN u.low AND u.high
        ORDER BY t.changed_in, t.number LIMIT 1) t
    LIMIT 1;
END $$;

-- The sort key of what comes first in a lane: its first job from that cursor on, or its first turn.
CREATE OR REPLACE FUNCTION bikesched_first_in_lane(of_lane text, cursor bytea) RETURNS bytea
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN least(
        (SELECT bikesched_sort_key(j.priority, j.run_at, j.id) FROM bikesched_jobs j
         WHERE j.lane = of_lane AND bikesched_sort_key(j.priority, j.run_at, j.id) >= cursor ORDER BY 1 LIMIT 1),
        (SELECT bikesched_turn_cursor(t.priority, t.since) FROM bikesched_first_turn(of_lane) t));
END $$;

-- Deletes turns whose jobs are all gone, for the names that no node claims. Also repairs the line after a restore
-- or an UPDATE by hand. Returns how many turns it deleted.
CREATE OR REPLACE FUNCTION bikesched_tidy_turns(batch integer) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    deleted integer;
BEGIN
    -- A dump from another server may bring turns from transactions that lie far ahead, which would never come first.
    UPDATE bikesched_turns SET changed_in = DEFAULT, number = DEFAULT WHERE ctid = ANY (ARRAY(
        SELECT ahead.ctid FROM bikesched_lanes_with_turns() l CROSS JOIN LATERAL (
            SELECT t.ctid FROM bikesched_turns t
            WHERE t.lane = l.lane AND t.priority = l.priority AND t.changed_in > pg_snapshot_xmax(pg_current_snapshot())
            LIMIT 100 * batch FOR UPDATE SKIP LOCKED) ahead));
    -- An UPDATE of `run_at` may have moved a job to before its group's cursor.
    PERFORM bikesched_add_turn(first_job.lane, first_job.priority, first_job.sort_key) FROM (
        WITH RECURSIVE first_job (lane, priority, sort_key) AS (
            SELECT '' COLLATE "C", 0, NULL::bytea
            UNION ALL
            SELECT next.* FROM first_job CROSS JOIN LATERAL (
                SELECT j.lane, j.priority, bikesched_sort_key(j.priority, j.run_at, j.id) FROM bikesched_jobs j
                WHERE j.lane > first_job.lane AND bikesched_is_group_lane(j.lane) ORDER BY 1, 3 LIMIT 1) next
        )
        SELECT * FROM first_job OFFSET 1 LIMIT batch) first_job
    WHERE (SELECT true FROM bikesched_turns t WHERE t.group_lane = first_job.lane AND t.cursor <= first_job.sort_key
           ORDER BY t.changed_in DESC LIMIT 1) IS NULL;
    DELETE FROM bikesched_turns WHERE ctid = ANY (ARRAY(
        SELECT t.ctid FROM bikesched_turns t WHERE t.ctid = ANY (ARRAY(
            SELECT oldest.ctid FROM bikesched_lanes_with_turns() l CROSS JOIN LATERAL (
                SELECT o.ctid, o.group_digest, o.group_lane, o.cursor FROM bikesched_turns o
                WHERE o.lane = l.lane ORDER BY o.priority, o.changed_in LIMIT batch) oldest
            WHERE (SELECT true FROM bikesched_jobs j
                   WHERE j.lane = CASE WHEN oldest.group_digest = '' THEN l.lane ELSE oldest.group_lane END
                     AND bikesched_sort_key(j.priority, j.run_at, j.id) >= oldest.cursor LIMIT 1) IS NULL))
        FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS deleted = ROW_COUNT;
    RETURN deleted;
END $$;
