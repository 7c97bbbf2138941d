-- Sharing a name's concurrency or rate limit fairly between queues that different nodes work. A node sees only its own
-- lanes, and the node that frees capacity is the first to claim again, so it would starve the other queues. Lanes that
-- a limit holds back are therefore recorded in bikesched_rivals, and a claim yields to one whose first job sorts
-- earlier.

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
    waiter record;
    n integer;
BEGIN
    -- Capacity was left for these lanes and they are now claiming it, so they no longer wait.
    DELETE FROM bikesched_rivals r WHERE r.name = handler.name AND r.offered_at IS NOT NULL AND r.lane = ANY (lanes);
    FOR waiter IN
        SELECT r.lane, r.offered_at, first.sort_key FROM bikesched_rivals r
        CROSS JOIN bikesched_first_in_lane(r.lane, r.head) AS first (sort_key)
        WHERE r.name = handler.name AND lowest_cursor IS NOT NULL
          AND (rate_allows OR bikesched_lane_kind(r.lane) <> 'first')
          AND bikesched_lane_queue(r.lane) NOT IN (
              SELECT bikesched_lane_queue(lanes[k]) FROM unnest(limited) k
              UNION ALL SELECT q.queue FROM bikesched_paused_queues q WHERE q.until > bikesched_now())
        ORDER BY first.sort_key NULLS FIRST
    LOOP
        IF waiter.sort_key IS NULL OR waiter.offered_at < clock_timestamp() - interval '250 ms' THEN
            DELETE FROM bikesched_rivals r WHERE r.name = handler.name AND r.lane = waiter.lane;
        ELSIF waiter.sort_key < lowest_cursor THEN
            UPDATE bikesched_rivals r SET offered_at = clock_timestamp()
            WHERE r.name = handler.name AND r.lane = waiter.lane AND r.offered_at IS NULL;
            FOREACH n IN ARRAY limited LOOP
                holds[n] := coalesce(holds[n], 0.01);
            END LOOP;
            EXIT;
        END IF;
    END LOOP;
    INSERT INTO bikesched_rivals
    SELECT handler.name, lanes[k], cursors[k] FROM unnest(limited) k WHERE holds[k] IS NOT NULL
    ON CONFLICT DO NOTHING;
END $$;
