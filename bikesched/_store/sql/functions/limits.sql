-- The limits on a name's concurrency and rate, and the pauses of queues, as a claim applies them.

CREATE OR REPLACE FUNCTION bikesched_limited_handlers() RETURNS SETOF bikesched_handlers LANGUAGE sql STABLE AS $$
    SELECT * FROM bikesched_handlers WHERE coalesce(concurrency, rate_count, group_rate_count) IS NOT NULL
$$;

-- How many more first starts a rate allows now, and when the oldest start leaves the window.
CREATE OR REPLACE FUNCTION bikesched_rate_capacity(
    subject bytea, allowed integer, per double precision,
    OUT capacity integer, OUT free_at timestamptz
) LANGUAGE sql STABLE AS $$
    SELECT allowed - coalesce(newest.total - oldest.total + oldest.count, 0), oldest.at + span + stepped
    -- A handler starts a little after its claim, so the window is a little longer than asked.
    -- The lead and the time are read together, or a step of the clock between them would empty the window.
    FROM (SELECT (per + least(per / 20, 0.1)) * interval '1 second', (SELECT bikesched_clock_lead('0.1 s')),
                 (SELECT bikesched_now()) OFFSET 0) AS widened (span, stepped, moment)
    LEFT JOIN LATERAL (SELECT s.* FROM bikesched_starts s WHERE s.digest = subject AND s.at > moment - stepped - span
                       ORDER BY s.at, s.total LIMIT 1) oldest ON true
    LEFT JOIN LATERAL (SELECT s.* FROM bikesched_starts s WHERE s.digest = subject
                       ORDER BY s.at DESC, s.total DESC LIMIT 1) newest ON true
$$;

-- Records the first starts of the claim that this transaction has made, for the rate limits of these names and
-- their groups.
CREATE OR REPLACE FUNCTION bikesched_record_starts(names text[])
RETURNS void LANGUAGE plpgsql :settings AS $$
DECLARE
    clock_lead interval := bikesched_clock_lead('10 s');
    steady timestamptz := bikesched_now() - clock_lead;
    groups bytea[];
BEGIN
    WITH started AS (
        SELECT rated.digest, rated.per, rated.of_group, count(*) AS count
        FROM bikesched_handlers h
        JOIN bikesched_claimed_in(h.name, pg_current_xact_id(), pg_current_xact_id()) job ON job.begun = 0
        CROSS JOIN LATERAL (VALUES (bikesched_digest(h.name, ''), h.rate_per, false),
                                   (job.group_digest, h.group_rate_per, true)) AS rated (digest, per, of_group)
        WHERE h.name = ANY (names) AND rated.digest IS NOT NULL AND rated.per IS NOT NULL
        GROUP BY 1, 2, 3
    ), counted AS (
        INSERT INTO bikesched_starts
        SELECT started.digest, recorded, bikesched_after(recorded, per + 1), started.count,
               started.count + coalesce(newest.total, 0)
        FROM started
        LEFT JOIN LATERAL (SELECT s.at, s.total FROM bikesched_starts s WHERE s.digest = started.digest
                           ORDER BY s.at DESC, s.total DESC LIMIT 1) newest ON true
        -- The totals must rise with the times, even after a step back of the clock that no node has noticed.
        CROSS JOIN greatest(steady, newest.at) AS recorded
    )
    SELECT array_agg(digest) INTO groups FROM started WHERE of_group;
    -- Have these groups looked at again: the time of their next permit depends on the starts just recorded.
    PERFORM bikesched_add_to_inbox('group', groups);
END $$;

-- Applies limits and pauses to a claim. For each lane it returns how many jobs of its name may start, how many of its
-- name and kind may (a rate limits only first starts), and its hold: the seconds for which the node should not claim
-- from it. `limited` lists the names that have a limit, and `rated` those that have a rate. Running jobs are counted
-- under the name's lock instead of being kept in a counter, which a crash could leave wrong.
CREATE OR REPLACE FUNCTION bikesched_allowance(
    lanes text[], cursors bytea[], INOUT name_limits integer[], OUT kind_limits integer[], OUT holds double precision[],
    OUT limited text[], OUT rated text[]
) LANGUAGE plpgsql AS $$
DECLARE
    names text[] := ARRAY(SELECT bikesched_lane_name(lane) FROM unnest(lanes) lane);
    handler bikesched_handlers;
    moment timestamptz;
    capacity integer;
    rate record;
    pause record;
    n integer;
BEGIN
    kind_limits := array_fill(NULL::integer, ARRAY[cardinality(lanes)]);
    holds := kind_limits;
    FOR handler IN SELECT * FROM bikesched_limited_handlers() h WHERE h.name = ANY (names) ORDER BY h.name LOOP
        PERFORM bikesched_lock('limit ' || handler.name);
        moment := bikesched_now();
        limited := limited || handler.name;
        capacity := CASE WHEN handler.concurrency IS NOT NULL
                         THEN handler.concurrency - bikesched_count_running(handler.name) END;
        SELECT * INTO rate
        FROM bikesched_rate_capacity(bikesched_digest(handler.name, ''), handler.rate_count, handler.rate_per);
        IF coalesce(handler.rate_count, handler.group_rate_count) IS NOT NULL THEN
            rated := rated || handler.name;
        END IF;
        FOREACH n IN ARRAY array_positions(names, handler.name) LOOP
            name_limits[n] := least(name_limits[n], capacity);
            IF bikesched_lane_kind(lanes[n]) = 'first' THEN
                kind_limits[n] := rate.capacity;
            END IF;
            holds[n] := CASE WHEN kind_limits[n] <= 0 THEN bikesched_seconds(moment, rate.free_at)
                             WHEN capacity <= 0 THEN 'Infinity' END;
        END LOOP;
        holds := bikesched_yield_to_waiters(handler, coalesce(rate.capacity > 0, true), lanes, cursors, holds);
    END LOOP;
    FOR pause IN
        SELECT requested.n, 1 AS seconds FROM unnest(lanes, names) WITH ORDINALITY AS requested (lane, name, n)
        JOIN bikesched_regroupings r ON r.name = requested.name AND r.stricter
          AND bikesched_lane_kind(requested.lane) = 'first'
        UNION ALL
        SELECT requested.n, bikesched_seconds(bikesched_now(), q.until)
        FROM unnest(lanes) WITH ORDINALITY AS requested (lane, n)
        JOIN bikesched_paused_queues q ON q.queue = bikesched_lane_queue(requested.lane) AND q.until > bikesched_now()
    LOOP
        holds[pause.n] := pause.seconds;
    END LOOP;
END $$;
