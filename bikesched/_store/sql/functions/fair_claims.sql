-- The parts of a claim in which the groups of one fair name take turns. fair_turns.sql describes the line.

-- A lane from which a claim may take jobs, with the node's cursor and what a rate leaves for its kind.
CREATE OR REPLACE FUNCTION bikesched_open_lanes(
    lanes text[], cursors bytea[], kind_limits integer[], holds double precision[]
) RETURNS TABLE (lane text, cursor bytea, kind_limit integer) LANGUAGE sql IMMUTABLE AS $$
    SELECT l.lane, l.cursor, l.kind_limit
    FROM unnest(lanes, cursors, kind_limits, holds) AS l (lane, cursor, kind_limit, hold) WHERE l.hold IS NULL
$$;

-- Returns the highest priority that has work in these lanes. Jobs with no group are stored without a turn, so that
-- plain jobs pay nothing for it. If some of that priority have none, this gives them one.
CREATE OR REPLACE FUNCTION bikesched_line_up(lanes text[], cursors bytea[], holds double precision[])
RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    highest integer;
BEGIN
    WITH first AS MATERIALIZED (
        SELECT open.lane, job.priority AS job_priority, turn.priority AS turn_priority, turn.changed_in
        FROM bikesched_open_lanes(lanes, cursors, NULL, holds) open
        CROSS JOIN bikesched_first_turn(open.lane) turn
        LEFT JOIN LATERAL (
            SELECT j.priority FROM bikesched_jobs j
            WHERE j.lane = open.lane AND bikesched_sort_key(j.priority, j.run_at, j.id) >= open.cursor
            ORDER BY bikesched_sort_key(j.priority, j.run_at, j.id) LIMIT 1) job ON true
    ), best AS (
        SELECT max(greatest(job_priority, turn_priority)) AS priority FROM first
    ), added AS (
        INSERT INTO bikesched_turns (lane, priority, group_digest, group_lane, cursor, since)
        SELECT first.lane, best.priority, '', ungrouped, '', bikesched_now()
        FROM first JOIN best ON best.priority = first.job_priority
        CROSS JOIN bikesched_group_lane(first.lane, best.priority, '') ungrouped
        WHERE (SELECT true FROM bikesched_turns t WHERE t.group_lane = ungrouped AND t.changed_in >= first.changed_in
               LIMIT 1) IS NULL
    )
    SELECT priority INTO highest FROM best;
    RETURN highest;
END $$;

-- Locks the first turns of these lanes. Returns their groups in order, at most `reach` of them, with the transaction of
-- each one's first turn, and whether more groups may follow.
CREATE OR REPLACE FUNCTION bikesched_next_groups(
    lanes text[], holds double precision[], of_priority integer, reach integer,
    OUT digests bytea[], OUT in_line_since xid8[], OUT more boolean
) LANGUAGE plpgsql AS $$
DECLARE
    width integer := reach + 32;  -- a group may have several turns
BEGIN
    WITH front AS MATERIALIZED (
        SELECT turn.* FROM bikesched_open_lanes(lanes, NULL, NULL, holds) open CROSS JOIN LATERAL (
            SELECT t.* FROM bikesched_turns_bookmark(open.lane, of_priority) saved, bikesched_unseen(saved) u
            CROSS JOIN LATERAL (
                SELECT t.group_digest, t.changed_in, t.number FROM bikesched_turns t
                WHERE t.lane = open.lane AND t.priority = of_priority AND t.changed_in BETWEEN u.low AND u.high
                ORDER BY t.changed_in, t.number LIMIT width FOR UPDATE SKIP LOCKED) t
            LIMIT width) turn
    )
    SELECT (array_agg(group_digest ORDER BY changed_in, number))[:reach],
           (array_agg(changed_in ORDER BY changed_in, number))[:reach],
           count(*) > reach OR (SELECT count(*) >= width FROM front)
    INTO digests, in_line_since, more
    FROM (SELECT DISTINCT ON (group_digest) * FROM front ORDER BY group_digest, changed_in, number) first_turns;
END $$;

-- Chooses and locks up to `wanted` jobs of one priority: one of each group in line, then a second of each, and so on.
-- Deletes the turns of the groups that it served or found nothing in, and returns them, merged and in their new order,
-- for bikesched_end_turns.
CREATE OR REPLACE FUNCTION bikesched_take_turns(
    wanted integer, lanes text[], cursors bytea[], cutoff bytea, kind_limits integer[], holds double precision[],
    largest integer, OUT chosen tid[], OUT bytes bigint, OUT taken bikesched_turns[]
) LANGUAGE plpgsql AS $$
DECLARE
    most_merged CONSTANT integer := 10000;
    moment timestamptz;
    highest integer;
    reach integer;
    next record;
    quota integer;
    used tid[];
BEGIN
    SELECT least(wanted, coalesce(sum(coalesce(open.kind_limit, wanted)), 0)) INTO wanted
    FROM bikesched_open_lanes(lanes, cursors, kind_limits, holds) open;
    IF wanted <= 0 THEN
        RETURN;
    END IF;
    -- One claim of a name at a time. A second would see only the groups that the first has not taken.
    PERFORM bikesched_lock('fair ' || bikesched_lane_name(lanes[1]));
    moment := bikesched_now();
    highest := bikesched_line_up(lanes, cursors, holds);
    IF highest IS NULL OR bikesched_sort_key(highest, '-infinity') > cutoff THEN
        RETURN;
    END IF;
    reach := wanted;
    LOOP
        next := bikesched_next_groups(lanes, holds, highest, reach);
        EXIT WHEN next.digests IS NULL;
        quota := CASE WHEN next.more THEN 1 ELSE ceil(wanted::real / cardinality(next.digests)) END;
        WITH waiting AS MATERIALIZED (
            SELECT g.place, g.digest, open.lane, open.kind_limit, group_lane, own.turns,
                   CASE WHEN g.digest = '' THEN open.cursor ELSE own.cursor END AS cursor
            FROM unnest(next.digests, next.in_line_since) WITH ORDINALITY AS g (digest, since, place)
            CROSS JOIN bikesched_open_lanes(lanes, cursors, kind_limits, holds) open
            CROSS JOIN LATERAL (SELECT bikesched_group_lane(open.lane, highest, g.digest) OFFSET 0) AS named (group_lane)
            CROSS JOIN LATERAL (
                SELECT array_agg(t.ctid) AS turns, decode(min(encode(t.cursor, 'hex') COLLATE "C"), 'hex') AS cursor FROM (
                    SELECT t.ctid, t.cursor FROM bikesched_turns t
                    WHERE t.group_lane = named.group_lane AND t.changed_in >= g.since
                    LIMIT most_merged FOR UPDATE SKIP LOCKED) t) own
            WHERE own.turns IS NOT NULL
        ), candidate AS MATERIALIZED (
            SELECT w.place, w.kind_limit, bikesched_lane_kind(w.lane) AS kind, job.ctid, job.size,
                   row_number() OVER (PARTITION BY w.place ORDER BY job.sort_key) AS round
            FROM waiting w CROSS JOIN LATERAL (
                SELECT j.ctid, octet_length(j.payload) AS size,
                       bikesched_sort_key(j.priority, j.run_at, j.id) AS sort_key
                FROM bikesched_jobs j
                WHERE j.lane = CASE WHEN w.digest = '' THEN w.lane ELSE w.group_lane END
                  AND bikesched_sort_key(j.priority, j.run_at, j.id)
                      BETWEEN w.cursor AND bikesched_end_of_priority(highest)
                  AND (j.start_by IS NULL OR j.start_by > moment)
                  AND (largest IS NULL OR octet_length(j.payload) <= largest)
                ORDER BY 3 LIMIT least(quota, w.kind_limit) FOR NO KEY UPDATE SKIP LOCKED) job
        ), picked AS MATERIALIZED (
            SELECT * FROM (
                SELECT *, row_number() OVER (PARTITION BY kind ORDER BY round, place) AS rank FROM candidate
                WHERE round <= quota) c
            WHERE kind_limit IS NULL OR rank <= kind_limit ORDER BY round, place LIMIT wanted
        ), moved AS (
            -- A group that has a job to run and got none keeps its place.
            SELECT place, max(rounds) AS rounds, array_agg(turn) FILTER (WHERE (turn).lane IS NOT NULL) AS merged
            FROM (
                SELECT place, 0 AS rounds, false AS has_job,
                       (lane, highest, NULL, NULL, digest, group_lane, cursor, NULL)::bikesched_turns AS turn
                FROM waiting
                UNION ALL SELECT place, 0, true, NULL FROM candidate WHERE round = 1
                UNION ALL SELECT place, max(round), true, NULL FROM picked GROUP BY place) facts
            GROUP BY place HAVING max(rounds) > 0 OR NOT bool_or(has_job)
        )
        SELECT array_agg(ctid), sum(size),
               ARRAY(SELECT unnest(merged) FROM (SELECT * FROM moved ORDER BY rounds, place) m),
               ARRAY(SELECT unnest(turns) FROM waiting WHERE place NOT IN (  -- hashed, unlike some joins
                   SELECT place FROM waiting EXCEPT SELECT place FROM moved))
        INTO chosen, bytes, taken, used FROM picked;
        -- The jobs of the first groups may all be cancelled or locked. Then look further, before leaving slots idle.
        EXIT WHEN chosen IS NOT NULL OR NOT next.more OR reach >= 500;
        reach := 8 * reach;
    END LOOP;
    DELETE FROM bikesched_turns WHERE ctid = ANY (used);
    IF next.digests = ARRAY[bytea ''] AND NOT next.more THEN
        taken := NULL;  -- jobs with no group need no turn while they are alone
    END IF;
    IF (SELECT bikesched_has_group_limit(h) FROM bikesched_handlers h WHERE h.name = bikesched_lane_name(lanes[1])) THEN
        PERFORM bikesched_revoke_unchecked(taken) FROM bikesched_jobs j WHERE j.ctid = ANY (chosen)
        HAVING bool_or(j.changed_in IS NULL AND bikesched_is_group_lane(j.lane));
    END IF;
END $$;

-- A new job of a fair name with no group limit skips the wait for a permit, and so has no `changed_in`. If the name got
-- such a limit before that job was committed, this sends it to wait for one, and the claim no longer finds its row.
CREATE OR REPLACE FUNCTION bikesched_revoke_unchecked(taken bikesched_turns[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM bikesched_revoke_permits(ARRAY(
        SELECT job.id FROM unnest(taken) t CROSS JOIN LATERAL (
            SELECT j.id FROM bikesched_jobs j
            WHERE j.lane = t.group_lane AND bikesched_sort_key(j.priority, j.run_at, j.id) >= t.cursor
              AND j.changed_in IS NULL
            ORDER BY bikesched_sort_key(j.priority, j.run_at, j.id) LIMIT 500) job));
END $$;

-- After the chosen jobs are claimed, puts the groups that have more at the back of the line. Brings the claim's new
-- cursors forward to the lanes' first turns, and returns whether there are any. A hold of zero tells the node that
-- groups have left the line, so that a claim which got no job is worth repeating at once.
CREATE OR REPLACE FUNCTION bikesched_end_turns(
    taken bikesched_turns[], lanes text[], INOUT cursors bytea[], INOUT holds double precision[], OUT has_turns boolean
) LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := bikesched_now();
    seen pg_snapshot := pg_current_snapshot();
    still_in_line integer;
    first bikesched_turns;
BEGIN
    -- This reads without SKIP LOCKED, so that no cursor passes a job that another transaction may yet release.
    INSERT INTO bikesched_turns (lane, priority, group_digest, group_lane, cursor, since)
    SELECT t.lane, t.priority, t.group_digest, t.group_lane, job.sort_key, moment
    FROM unnest(taken) WITH ORDINALITY t CROSS JOIN LATERAL (
        SELECT bikesched_sort_key(j.priority, j.run_at, j.id) AS sort_key FROM bikesched_jobs j
        WHERE j.lane = CASE WHEN t.group_digest = '' THEN t.lane ELSE t.group_lane END
          AND bikesched_sort_key(j.priority, j.run_at, j.id) BETWEEN t.cursor AND bikesched_end_of_priority(t.priority)
        ORDER BY 1 LIMIT 1) job
    ORDER BY t.ordinality;
    GET DIAGNOSTICS still_in_line = ROW_COUNT;
    has_turns := false;
    FOR n IN 1 .. cardinality(lanes) LOOP
        first := bikesched_first_turn(lanes[n]);
        IF first.lane IS NOT NULL THEN
            has_turns := true;
            cursors[n] := least(cursors[n], bikesched_turn_cursor(first.priority, first.since));
        END IF;
        IF still_in_line < cardinality(taken) THEN
            holds[n] := coalesce(holds[n], 0);
        END IF;
        -- Every claim leaves dead entries at the front, so this bookmark is worth having while vacuum is not held back.
        IF taken <> '{}' AND coalesce(first.priority = (taken[1]).priority, true) THEN
            PERFORM bikesched_save_bookmark(
                bikesched_turns_bookmark(lanes[n], (taken[1]).priority), seen, first.changed_in, always => true);
        END IF;
    END LOOP;
END $$;
