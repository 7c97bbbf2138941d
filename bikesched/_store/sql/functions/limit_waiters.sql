-- Sharing a name's concurrency or rate between queues that different nodes work. A node sees only its own lanes, and
-- the one that frees room asks for it first, so it must be told when another queue has a better job waiting.

-- Takes a claim's lanes with their cursors and holds, and returns the holds: short ones are added for the lanes of this
-- name that should give way to a rival.
CREATE OR REPLACE FUNCTION bikesched_give_way(
    rule bikesched_handlers, rate_is_open boolean, lanes text[], cursors bytea[], INOUT holds double precision[]
) LANGUAGE plpgsql AS $$
DECLARE
    own integer[] := ARRAY(
        SELECT k FROM generate_subscripts(lanes, 1) k WHERE split_part(lanes[k], E'\t', 1) = rule.name
           AND (rule.concurrency IS NOT NULL OR rule.rate_count IS NOT NULL AND lanes[k] LIKE E'%\tfirst'));
    best bytea := (SELECT cursors[k] FROM unnest(own) k WHERE holds[k] IS NULL ORDER BY 1 LIMIT 1);
    rival record;
    n integer;
BEGIN
    -- These have come for what was offered.
    DELETE FROM bikesched_rivals r WHERE r.name = rule.name AND r.offered_at IS NOT NULL AND r.lane = ANY (lanes);
    FOR rival IN
        SELECT r.lane, r.offered_at, first.place FROM bikesched_rivals r
        LEFT JOIN LATERAL (
            SELECT bikesched_sort_key(j.priority, j.run_at, j.id) AS place FROM bikesched_jobs j
            WHERE j.lane = r.lane AND bikesched_sort_key(j.priority, j.run_at, j.id) >= r.head ORDER BY 1 LIMIT 1
        ) first ON true
        WHERE r.name = rule.name AND best IS NOT NULL AND (rate_is_open OR r.lane NOT LIKE E'%\tfirst')
          AND split_part(r.lane, E'\t', 2) NOT IN (
              SELECT split_part(lanes[k], E'\t', 2) FROM unnest(own) k
              UNION ALL SELECT q.queue FROM bikesched_paused_queues q WHERE q.until > bikesched_now())
        ORDER BY first.place NULLS FIRST
    LOOP
        IF rival.place IS NULL OR rival.offered_at < clock_timestamp() - interval '250 ms' THEN
            DELETE FROM bikesched_rivals r WHERE r.name = rule.name AND r.lane = rival.lane;
        ELSIF rival.place < best THEN
            UPDATE bikesched_rivals r SET offered_at = clock_timestamp()
            WHERE r.name = rule.name AND r.lane = rival.lane AND r.offered_at IS NULL;
            FOREACH n IN ARRAY own LOOP
                holds[n] := coalesce(holds[n], 0.01);
            END LOOP;
            EXIT;
        END IF;
    END LOOP;
    INSERT INTO bikesched_rivals SELECT rule.name, lanes[k], cursors[k] FROM unnest(own) k WHERE holds[k] IS NOT NULL
    ON CONFLICT DO NOTHING;
END $$;
