-- The limits on a name's concurrency and rate, and the pauses of queues, as a claim applies them.

CREATE OR REPLACE FUNCTION bikesched_limited_handlers() RETURNS SETOF bikesched_handlers LANGUAGE sql STABLE AS $$
    SELECT * FROM bikesched_handlers WHERE coalesce(concurrency, rate_count, group_rate_count) IS NOT NULL
$$;

-- A stored job's lane. Rates count every attempt, every run after a postpone and every run after a crash. Such a
-- `new_attempt` goes into the lane of first starts, which rates hold back. A job that resumes from a wait does not.
CREATE OR REPLACE FUNCTION bikesched_next_lane(
    name text, queue text, priority integer, begun integer, crashes integer, new_attempt boolean
) RETURNS text
IMMUTABLE RETURN bikesched_lane(name, queue, priority, CASE WHEN new_attempt AND crashes < 2 THEN 0 ELSE begun END, crashes);

-- Whether the run after one with that outcome is a new attempt. One that was handed back starts again if it has not
-- got as far as a step.
CREATE OR REPLACE FUNCTION bikesched_attempt_follows(job uuid, outcome text, was_attempt boolean, unstarted boolean)
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF outcome = 'released' AND was_attempt THEN
        RETURN unstarted OR (SELECT true FROM bikesched_steps s WHERE s.job_id = job LIMIT 1) IS NULL;
    END IF;
    RETURN nullif(outcome IN ('retrying', 'postponed', 'restarted'), false);
END $$;

-- Charges the attempts that this transaction has claimed to the rates of these names and their groups.
CREATE OR REPLACE FUNCTION bikesched_record_starts(names text[])
RETURNS void LANGUAGE plpgsql :settings AS $$
DECLARE
    started record;
    groups bytea[];
BEGIN
    FOR started IN
        SELECT rated.digest, rated.per, rated.of_group, count(*)::integer AS count
        FROM bikesched_handlers h
        JOIN bikesched_claimed_in(h.name, pg_current_xact_id(), pg_current_xact_id()) job
            ON job.begun = 0 OR job.new_attempt
        CROSS JOIN LATERAL (VALUES (bikesched_digest(h.name, ''), h.rate_per, false),
                                   (job.group_digest, h.group_rate_per, true)) AS rated (digest, per, of_group)
        WHERE h.name = ANY (names) AND rated.digest IS NOT NULL AND rated.per IS NOT NULL
        GROUP BY 1, 2, 3
    LOOP
        PERFORM bikesched_charge_rate(started.digest, started.per, started.count);
        IF started.of_group THEN
            groups := groups || started.digest;
        END IF;
    END LOOP;
    -- Have these groups looked at again: the time of their next permit depends on the starts just recorded.
    PERFORM bikesched_add_to_inbox('group', groups);
END $$;

-- Applies limits and pauses to a claim. For each lane it returns how many jobs of its name may start, how many of its
-- name and kind may (a rate does not limit resumptions), and its hold: the seconds for which the node should not claim
-- from it. `limited` lists the names that have a limit, and `rated` those that have a rate. Running jobs are counted
-- under the name's lock instead of being kept in a counter, which a crash could leave wrong.
CREATE OR REPLACE FUNCTION bikesched_allowance(
    lanes text[], cursors bytea[], INOUT name_limits integer[], OUT kind_limits integer[], OUT holds double precision[],
    OUT limited text[], OUT rated text[]
) LANGUAGE plpgsql AS $$
DECLARE
    names text[] := ARRAY(SELECT bikesched_lane_name(lane) FROM unnest(lanes) lane);
    handler bikesched_handlers;
    capacity integer;
    suspects integer;
    rate record;
    pause record;
    n integer;
BEGIN
    kind_limits := array_fill(NULL::integer, ARRAY[cardinality(lanes)]);
    holds := kind_limits;
    FOR handler IN SELECT * FROM bikesched_limited_handlers() h WHERE h.name = ANY (names) ORDER BY h.name LOOP
        PERFORM bikesched_lock('limit ' || handler.name);
        limited := limited || handler.name;
        capacity := CASE WHEN handler.concurrency IS NOT NULL
                         THEN handler.concurrency - bikesched_count_running(handler.name) END;
        SELECT * INTO rate
        FROM bikesched_rate_room(bikesched_digest(handler.name, ''), handler.rate_count, handler.rate_per, 1);
        -- A claim takes one suspect, which has the first of the rate's room.
        suspects := (SELECT count(*) FROM unnest(lanes, names) AS requested (lane, name)
                     WHERE name = handler.name AND bikesched_lane_kind(lane) = 'suspect');
        IF coalesce(handler.rate_count, handler.group_rate_count) IS NOT NULL THEN
            rated := rated || handler.name;
        END IF;
        FOREACH n IN ARRAY array_positions(names, handler.name) LOOP
            name_limits[n] := least(name_limits[n], capacity);
            IF bikesched_lane_kind(lanes[n]) = 'first' THEN
                kind_limits[n] := rate.room - least(suspects, rate.room);
            END IF;
            holds[n] := CASE WHEN rate.room <= 0 AND bikesched_lane_kind(lanes[n]) <> 'again' THEN rate.free_in
                             WHEN capacity <= 0 THEN 'Infinity' END;
        END LOOP;
        holds := bikesched_yield_to_waiters(handler, coalesce(rate.room > 0, true), lanes, cursors, holds);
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
