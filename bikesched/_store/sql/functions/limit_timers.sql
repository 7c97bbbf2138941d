-- Looking at the lines of limit_lines.sql when no request does: when time has given a budget room, or when something
-- that is gone holds a line up. _node/services/limit_lines.py calls these.

CREATE OR REPLACE FUNCTION bikesched_places_of_dead_nodes() RETURNS SETOF bikesched_limit_holders
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT h.* FROM bikesched_nodes n
    CROSS JOIN LATERAL (SELECT * FROM bikesched_limit_holders h WHERE h.node_id = n.id OFFSET 0) h
    WHERE bikesched_node_is_gone(n.id);
END $$;

-- The budgets whose lines are held up by something that is gone: a dead node's places, a promise that has lapsed, or a
-- first step that cannot run. Where a step that costs one finds no room, no other would.
CREATE OR REPLACE FUNCTION bikesched_stuck_budgets() RETURNS SETOF bytea LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
    SELECT gone.digest FROM (
        SELECT h.digest FROM bikesched_places_of_dead_nodes() h
        UNION SELECT p.digest FROM bikesched_limit_promises p WHERE bikesched_promise_has_lapsed(p)
        UNION SELECT l.blocked_on FROM (
            SELECT * FROM bikesched_limit_lines l WHERE l.costly ORDER BY l.turn LIMIT 200) l
        CROSS JOIN LATERAL (SELECT * FROM bikesched_limit_queue w
                            WHERE w.line = l.id AND w.arrival = l.first_arrival OFFSET 0) w
        WHERE (bikesched_next_line(l.blocked_on)).next.id = l.id AND NOT bikesched_can_run_step(w.job_id, w.step)
    ) gone
    WHERE (SELECT b.ready_at IS NOT NULL FROM bikesched_budgets b WHERE b.digest = gone.digest);
END $$;

-- The seconds until some budget's lines may move, or NULL if time alone will move none.
CREATE OR REPLACE FUNCTION bikesched_next_limit(steady timestamptz DEFAULT NULL, look_for_stuck boolean DEFAULT true)
RETURNS double precision LANGUAGE plpgsql :settings AS $$
DECLARE
    ready timestamptz := (SELECT min(b.ready_at) FROM bikesched_budgets b);
BEGIN
    IF ready IS NULL THEN
        RETURN NULL;
    ELSIF look_for_stuck AND EXISTS (SELECT FROM bikesched_stuck_budgets()) THEN
        RETURN 0;
    END IF;
    -- The poll does not check the clock. If this is wrong for that, the step is soon recorded, and the nodes poll again.
    steady := coalesce(steady, bikesched_now() - bikesched_clock_offset());
    RETURN nullif(greatest(bikesched_seconds(steady, ready), 0), 'Infinity');
END $$;

-- Serves a batch of the budgets whose lines may move now. Returns the seconds until the next.
CREATE OR REPLACE FUNCTION bikesched_serve_limits(batch integer, look_for_stuck boolean)
RETURNS double precision LANGUAGE plpgsql :settings SET lock_timeout = '50ms' AS $$
DECLARE
    steady timestamptz := (bikesched_rate_time()).earliest;
    due bytea[] := ARRAY(SELECT b.digest FROM bikesched_budgets b WHERE b.ready_at <= steady ORDER BY b.ready_at LIMIT batch);
    stuck bytea[] := ARRAY(SELECT * FROM bikesched_stuck_budgets() WHERE look_for_stuck LIMIT batch);
BEGIN
    due := due || stuck;
    PERFORM bikesched_lock_budgets(due || ARRAY(
        SELECT unnest((bikesched_next_line(budget)).next.budgets) FROM unnest(due) budget));
    IF NOT bikesched_serve_unlocked_lines(due) THEN
        RETURN 0.25;  -- a locked budget stays due, and must not keep the node busy
    END IF;
    RETURN bikesched_next_limit((bikesched_rate_time()).earliest, cardinality(stuck) = batch);
END $$;

-- These jobs have been cancelled, deleted or recovered. If they may hold up a limit's lines, has the nodes look.
CREATE OR REPLACE FUNCTION bikesched_notify_lines(ids uuid[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM bikesched_limit_queue w WHERE w.job_id = ANY (ids))
       OR EXISTS (SELECT FROM bikesched_limit_promises p WHERE p.job_id = ANY (ids))
       OR EXISTS (SELECT FROM bikesched_places_of_dead_nodes()) THEN
        PERFORM bikesched_notify('poll');
    END IF;
END $$;
