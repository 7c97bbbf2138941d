-- Sharing a name's concurrency or rate limit fairly between queues that different nodes work. A node sees only its own
-- lanes, and the node that frees capacity is the first to claim again, so it would starve the other queues. Lanes that
-- a limit holds back are therefore recorded in bikesched_rivals, and a claim yields to one whose first job sorts
-- earlier.

CREATE OR REPLACE FUNCTION bikesched_limit_waiters(job_name text, wanted bigint) RETURNS bikesched_rivals[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT r FROM bikesched_rivals r WHERE r.name = job_name AND r.revision = wanted AND r.lane <> '');
END $$;

-- Takes a claim's lanes with their cursors and holds, and returns the holds. If another queue's lane should go first,
-- this handler's lanes get a short hold. Those that are held are recorded as waiters themselves.
CREATE OR REPLACE FUNCTION bikesched_yield_to_waiters(
    handler bikesched_handlers, rate_allows boolean, lanes text[], cursors bytea[], INOUT holds double precision[]
) LANGUAGE plpgsql AS $$
DECLARE
    limited integer[] := ARRAY(
        SELECT k FROM generate_subscripts(lanes, 1) k WHERE bikesched_lane_name(lanes[k]) = handler.name
           AND (handler.concurrency IS NOT NULL
                OR handler.rate_count IS NOT NULL AND bikesched_lane_kind(lanes[k]) = 'first'));
    lowest_cursor bytea := (SELECT cursors[k] FROM unnest(limited) k WHERE holds[k] IS NULL ORDER BY 1 LIMIT 1);
    newest bigint := coalesce(
        (SELECT r.revision FROM bikesched_rivals r WHERE r.name = handler.name ORDER BY r.revision DESC LIMIT 1), 0);
    waiters bikesched_rivals[] := bikesched_limit_waiters(handler.name, newest);
    -- Capacity was left for these lanes and they are now claiming it, so they no longer wait.
    gone text[] := ARRAY(SELECT r.lane FROM unnest(waiters) r WHERE r.offered_at IS NOT NULL AND r.lane = ANY (lanes));
    offered text;
    arrived bikesched_rivals[];
    waiter record;
    n integer;
BEGIN
    FOR waiter IN
        SELECT r.lane, r.offered_at, first.sort_key FROM unnest(waiters) r
        CROSS JOIN bikesched_first_in_lane(r.lane, r.head) AS first (sort_key)
        WHERE r.lane <> ALL (gone) AND lowest_cursor IS NOT NULL
          AND (rate_allows OR bikesched_lane_kind(r.lane) <> 'first')
          AND bikesched_lane_queue(r.lane) NOT IN (
              SELECT bikesched_lane_queue(lanes[k]) FROM unnest(limited) k
              UNION ALL SELECT q.queue FROM bikesched_paused_queues q WHERE q.until > bikesched_now())
        ORDER BY first.sort_key NULLS FIRST
    LOOP
        IF waiter.sort_key IS NULL OR bikesched_seconds(waiter.offered_at, clock_timestamp()) NOT BETWEEN 0 AND 0.25
        THEN
            gone := gone || waiter.lane;
        ELSIF waiter.sort_key < lowest_cursor THEN
            offered := CASE WHEN waiter.offered_at IS NULL THEN waiter.lane END;
            FOREACH n IN ARRAY limited LOOP
                holds[n] := coalesce(holds[n], 0.01);
            END LOOP;
            EXIT;
        END IF;
    END LOOP;
    arrived := ARRAY(
        SELECT (handler.name, lanes[k], cursors[k], NULL, NULL)::bikesched_rivals FROM unnest(limited) k
        WHERE holds[k] IS NOT NULL
          AND (lanes[k] = ANY (gone) OR lanes[k] NOT IN (SELECT r.lane FROM unnest(waiters) r)));
    IF offered IS NOT NULL OR cardinality(gone) + cardinality(arrived) > 0 THEN
        DELETE FROM bikesched_rivals WHERE ctid = ANY (ARRAY(
            SELECT r.ctid FROM bikesched_rivals r WHERE r.name = handler.name AND r.revision = newest
            FOR UPDATE SKIP LOCKED));
        INSERT INTO bikesched_rivals
        SELECT r.name, r.lane, r.head, CASE WHEN r.lane = offered THEN clock_timestamp() ELSE r.offered_at END, newest + 1
        FROM unnest(waiters) r WHERE r.lane <> ALL (gone)
        UNION ALL SELECT r.name, r.lane, r.head, NULL, newest + 1 FROM unnest(arrived) r
        UNION ALL SELECT handler.name, '', '', NULL, newest + 1
        ON CONFLICT DO NOTHING;  -- the test harness, whose snapshot may be outdated, gets a serialization failure
    END IF;
END $$;
