-- What a Limit has room for. A *budget* is one limit, or one key's copy of it: a row of bikesched_budgets. Its room is
-- what its rate's window and its holders leave, less what is promised to steps that have been woken to come for it.
-- All of a budget's rows change only under its lock.

-- No job's name has a newline, so this is never the digest of a handler's or a group's rate.
CREATE OR REPLACE FUNCTION bikesched_budget_digest(name text, key text) RETURNS bytea
STABLE RETURN bikesched_digest(E'limit\n' || name, coalesce(key, ''));

-- Budgets share 1,024 locks, since one statement may use more of them than PostgreSQL's lock table holds.
CREATE OR REPLACE FUNCTION bikesched_budget_lock(budget bytea) RETURNS text
IMMUTABLE RETURN 'budget ' || (get_byte(budget, 1) % 4 * 256 + get_byte(budget, 0))::text;

-- A transaction calls this once, so that all take their locks in the same order. It may only try for further ones.
-- Only the engine holds these, and briefly, so they are worth a longer wait than a row is.
CREATE OR REPLACE FUNCTION bikesched_lock_budgets(budgets bytea[]) RETURNS void
LANGUAGE plpgsql SET lock_timeout = '2s' AS $$
BEGIN
    PERFORM bikesched_lock(subject) FROM (
        SELECT DISTINCT bikesched_budget_lock(budget) COLLATE "C" FROM unnest(budgets) budget ORDER BY 1) AS locks (subject);
END $$;

-- A woken step takes a moment to come, so it is woken that long before a rate has room for it. It then waits in its
-- slot, which it could not do while the test harness keeps the clock still.
CREATE OR REPLACE FUNCTION bikesched_wake_ahead() RETURNS double precision
STABLE RETURN CASE WHEN to_regclass('bikesched_test_clock') IS NULL THEN 0.2 ELSE 0 END;

-- How many of a budget's places are taken. While vacuum is held back it begins at the oldest holder: see bookmarks.sql.
CREATE OR REPLACE FUNCTION bikesched_places_held(budget bytea) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    seen pg_snapshot := pg_current_snapshot();
    saved bikesched_bookmarks := bikesched_bookmark(budget || bytea 'places');
    reads bigint := bikesched_index_reads('bikesched_limit_holders_budgets');
    held record;
BEGIN
    SELECT coalesce(sum(h.places), 0) AS places, count(*)::integer AS count, min(h.changed_in::text::numeric) AS oldest
    INTO held FROM bikesched_unseen(saved) u CROSS JOIN LATERAL (
        SELECT * FROM bikesched_limit_holders h WHERE h.digest = budget AND h.changed_in BETWEEN u.low AND u.high OFFSET 0) h;
    -- One batch may free a hundred places, whose entries no scan can skip before the commit.
    IF bikesched_is_wasteful(bikesched_index_reads('bikesched_limit_holders_budgets') - reads, held.count + 100)
       AND (held.oldest::text::xid8 = saved.unseen_from) IS NOT TRUE THEN
        PERFORM bikesched_save_bookmark(saved, seen, held.oldest::text::xid8);
    END IF;
    RETURN held.places;
END $$;

-- In how many seconds a budget has room for that cost and those places: 0 if now, infinite if time will not help, and
-- NULL if they can never fit. `arrival` is that of a step in line, which goes before what is kept for later steps.
-- A step that has been `promised` its share leaves room only for the promises to earlier steps.
CREATE OR REPLACE FUNCTION bikesched_budget_wait(
    budget bytea, cost bigint, places bigint, arrival bigint DEFAULT NULL, promised boolean DEFAULT false
) RETURNS double precision LANGUAGE plpgsql AS $$
DECLARE
    b record;
    seconds double precision := 0;
BEGIN
    SELECT l.rate_count, l.rate_per, l.concurrency, own.paused_until, aside.*,
           CASE WHEN l.concurrency IS NOT NULL THEN bikesched_places_held(budget) END AS held
    INTO b FROM bikesched_budgets own JOIN bikesched_limits l ON l.name = ANY (ARRAY[own.name])
    CROSS JOIN LATERAL (
        SELECT coalesce(sum(p.cost), 0) AS cost, coalesce(sum(p.places), 0) AS places FROM bikesched_limit_promises p
        WHERE p.digest = budget AND CASE WHEN promised THEN NOT p.kept AND p.arrival < bikesched_budget_wait.arrival
                                         ELSE (p.kept AND p.arrival >= bikesched_budget_wait.arrival) IS NOT TRUE END
    ) aside
    WHERE own.digest = budget;
    IF cost > b.rate_count OR places > b.concurrency THEN
        RETURN NULL;
    ELSIF b.held + b.places + places > b.concurrency THEN
        RETURN 'Infinity';
    END IF;
    IF b.rate_count IS NOT NULL THEN
        seconds := coalesce((bikesched_rate_room(budget, b.rate_count, b.rate_per, cost + b.cost)).free_in, 'Infinity');
    END IF;
    IF b.paused_until IS NOT NULL THEN
        seconds := greatest(seconds, bikesched_seconds((bikesched_rate_time()).earliest, b.paused_until));
    END IF;
    RETURN seconds;
END $$;

-- Takes a cost and places from a budget. Returns the time of the rate's entry, if it made one.
CREATE OR REPLACE FUNCTION bikesched_take_from_budget(
    budget bytea, cost integer, places integer, node uuid, holder bigint
) RETURNS timestamptz LANGUAGE plpgsql AS $$
BEGIN
    IF places > 0 THEN
        INSERT INTO bikesched_limit_holders VALUES (budget, node, holder, places);
    END IF;
    RETURN CASE WHEN cost > 0 THEN bikesched_charge_rate(budget, (
        SELECT l.rate_per FROM bikesched_budgets b JOIN bikesched_limits l ON l.name = ANY (ARRAY[b.name])
        WHERE b.digest = budget), cost) END;
END $$;

CREATE OR REPLACE FUNCTION bikesched_node_is_gone(node uuid) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT b.dead FROM bikesched_last_beat(node) b), true);
END $$;

-- Whether a step's job would run it now, if the limits let it.
CREATE OR REPLACE FUNCTION bikesched_can_run_step(job uuid, step text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN coalesce((
        SELECT j.ended_at IS NULL AND (j.ending IS NULL OR starts_with(step, 'bikesched:unwind:')) AND (
            j.node_id IS NOT NULL
            OR (j.lane IS NOT NULL OR step = ANY (j.awaiting) AND j.divergence IS NULL)
               AND NOT EXISTS (SELECT FROM bikesched_paused_queues q WHERE q.queue = j.queue AND q.until > bikesched_now())
               AND EXISTS (SELECT FROM bikesched_nodes n WHERE NOT n.dead AND j.name = ANY (n.handlers)
                           AND (n.queues IS NULL OR j.queue = ANY (n.queues))))
        FROM bikesched_jobs j WHERE j.id = job), false);
END $$;

-- Whether a promise's step will not come for it, or has not in time: within a minute while its job waits for a slot or
-- for another limit, and within five seconds once it runs.
CREATE OR REPLACE FUNCTION bikesched_promise_has_lapsed(promise bikesched_limit_promises)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    age double precision := bikesched_seconds(promise.at, bikesched_steady_earliest());
BEGIN
    RETURN NOT bikesched_can_run_step(promise.job_id, promise.step) OR (
        SELECT CASE WHEN promise.kept OR j.lane IS NOT NULL THEN age > 60
                    ELSE age > 5 AND abs(bikesched_seconds(j.started_at, bikesched_now())) > 5 END
        FROM bikesched_jobs j WHERE j.id = promise.job_id);
END $$;

-- The `arrival` of a promise that goes before all others. Adding it to a step's own moves the step to the front.
CREATE OR REPLACE FUNCTION bikesched_front_of_line() RETURNS bigint IMMUTABLE RETURN -(1::bigint << 62);

-- Whether a promise has kept room idle for five seconds, because its job has found no slot. The room is then lent to
-- others, and the step gets a negative `arrival`: it is first when it comes, and its room is not lent again.
CREATE OR REPLACE FUNCTION bikesched_promise_is_idle(promise bikesched_limit_promises)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN NOT promise.kept AND promise.arrival > 0 AND bikesched_seconds(promise.at, bikesched_steady_earliest()) > 5
       AND (SELECT j.lane IS NOT NULL FROM bikesched_jobs j WHERE j.id = promise.job_id);
END $$;

-- Stores the limits that a node declares: a JSON array of rows of bikesched_limits. As with handlers, the node that
-- started last sets them, so that old nodes do not undo a deploy. Node ids rise with time. A node declares its limits
-- when it is `starting` and with each use. A locked row is left to the next use, unless a start changes the limit.
CREATE OR REPLACE FUNCTION bikesched_declare_limits(node uuid, declared text, starting boolean)
RETURNS void LANGUAGE plpgsql :settings AS $$
DECLARE
    new bikesched_limits;
    old bikesched_limits;
    changes boolean;
BEGIN
    FOR new IN SELECT * FROM jsonb_populate_recordset(NULL::bikesched_limits, declared::jsonb) ORDER BY name LOOP
        new.declared_by := node;
        SELECT * INTO old FROM bikesched_limits l WHERE l.name = new.name;
        CONTINUE WHEN old IS NOT DISTINCT FROM new;
        INSERT INTO bikesched_limit_declarations SELECT new.name, node, coalesce(new.rate_count, new.concurrency)
        WHERE NOT EXISTS (SELECT FROM bikesched_limit_declarations d WHERE d.name = new.name AND d.node_id = node);
        IF old.name IS NULL THEN
            INSERT INTO bikesched_limits SELECT new.* ON CONFLICT DO NOTHING;
        ELSIF old.declared_by <= node OR bikesched_node_is_gone(old.declared_by) THEN
            changes := (old.rate_count, old.rate_per, old.concurrency)
                       IS DISTINCT FROM (new.rate_count, new.rate_per, new.concurrency);
            CONTINUE WHEN CASE WHEN starting THEN NOT changes
                               ELSE EXISTS (SELECT FROM bikesched_budgets b WHERE b.name = new.name) END
                AND NOT EXISTS (SELECT FROM bikesched_limits l WHERE l.name = new.name FOR UPDATE SKIP LOCKED);
            UPDATE bikesched_limits l
            SET rate_count = new.rate_count, rate_per = new.rate_per, concurrency = new.concurrency, declared_by = node
            WHERE l.name = new.name AND l.declared_by = old.declared_by;
            -- Retention may have deleted it meanwhile.
            INSERT INTO bikesched_limits SELECT new.* WHERE NOT FOUND ON CONFLICT DO NOTHING;
            IF changes THEN  -- those in line may fit sooner now
                UPDATE bikesched_budgets SET ready_at = '-infinity' WHERE ctid = ANY (ARRAY(
                    SELECT b.ctid FROM bikesched_budgets b WHERE b.name = new.name AND b.ready_at IS NOT NULL
                    FOR UPDATE SKIP LOCKED));
                PERFORM bikesched_notify('poll');
            END IF;
        END IF;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION bikesched_limits_in_force(names text[])
RETURNS SETOF bikesched_limits LANGUAGE plpgsql :settings AS $$
BEGIN
    RETURN QUERY SELECT * FROM bikesched_limits l WHERE l.name = ANY (names);
END $$;

-- Whether a node went too long ago for a deploy to be replacing it. Beats go by clock_timestamp(): see nodes.sql.
CREATE OR REPLACE FUNCTION bikesched_node_is_long_gone(node uuid) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN coalesce((SELECT b.dead AND bikesched_seconds(b.at, clock_timestamp()) NOT BETWEEN -60 AND 120
                     FROM bikesched_last_beat(node) b), true);
END $$;

-- Whether another node declares a limit with room for that cost. One that started later than the node that asks counts
-- for a while after it has gone, since it may be restarting.
CREATE OR REPLACE FUNCTION bikesched_fits_elsewhere(node uuid, limit_name text, cost integer)
RETURNS boolean LANGUAGE plpgsql :settings AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM bikesched_limit_declarations d
        WHERE d.name = limit_name AND d.node_id <> node AND d.largest >= cost
          AND NOT CASE WHEN d.node_id > node THEN bikesched_node_is_long_gone(d.node_id)
                       ELSE bikesched_node_is_gone(d.node_id) END);
END $$;

-- Deletes a batch of the budgets that nothing uses any more, and the limits that are left with none. Returns how many
-- budgets it looked at.
CREATE OR REPLACE FUNCTION bikesched_expire_budgets(batch integer) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := bikesched_now();
    due bytea[] := ARRAY(SELECT b.digest FROM bikesched_budgets b WHERE b.expires_at <= moment
                         ORDER BY b.expires_at LIMIT batch);
BEGIN
    due := ARRAY(SELECT budget FROM unnest(due) budget WHERE bikesched_try_lock(bikesched_budget_lock(budget)));
    due := ARRAY(SELECT b.digest FROM bikesched_budgets b WHERE b.digest = ANY (due) FOR UPDATE SKIP LOCKED);
    DELETE FROM bikesched_limit_holders WHERE ctid = ANY (ARRAY(
        SELECT h.ctid FROM bikesched_limit_holders h WHERE h.digest = ANY (due) AND bikesched_node_is_gone(h.node_id)
        FOR UPDATE SKIP LOCKED));
    DELETE FROM bikesched_limit_promises WHERE ctid = ANY (ARRAY(
        SELECT p.ctid FROM bikesched_limit_promises p WHERE p.digest = ANY (due) AND bikesched_promise_has_lapsed(p)
          AND NOT EXISTS (SELECT FROM bikesched_limit_lines l WHERE l.blocked_on = p.digest) FOR UPDATE SKIP LOCKED));
    DELETE FROM bikesched_budgets b
    WHERE b.digest = ANY (due) AND (b.paused_until IS NULL OR b.paused_until <= (bikesched_rate_time()).earliest)
      AND (SELECT true FROM bikesched_starts s WHERE s.digest = b.digest LIMIT 1) IS NULL
      AND (SELECT true FROM bikesched_limit_holders h WHERE h.digest = b.digest LIMIT 1) IS NULL
      AND (SELECT true FROM bikesched_limit_promises p WHERE p.digest = b.digest LIMIT 1) IS NULL
      AND (SELECT true FROM bikesched_limit_line_budgets l WHERE l.digest = b.digest LIMIT 1) IS NULL;
    UPDATE bikesched_budgets b SET expires_at = greatest(moment + interval '10 seconds', (
        SELECT s.expires_at + bikesched_clock_offset() FROM bikesched_starts s WHERE s.digest = b.digest
        ORDER BY s.at DESC, s.total DESC LIMIT 1))
    WHERE b.digest = ANY (due);
    DELETE FROM bikesched_limits WHERE ctid = ANY (ARRAY(
        SELECT l.ctid FROM bikesched_limits l
        WHERE (SELECT true FROM bikesched_budgets b WHERE b.name = l.name LIMIT 1) IS NULL
          AND bikesched_node_is_gone(l.declared_by) ORDER BY l.name LIMIT batch FOR UPDATE SKIP LOCKED));
    DELETE FROM bikesched_limit_declarations WHERE ctid = ANY (ARRAY(
        SELECT d.ctid FROM bikesched_limit_declarations d WHERE bikesched_node_is_long_gone(d.node_id)
        ORDER BY d.name LIMIT batch FOR UPDATE SKIP LOCKED));
    RETURN cardinality(due);
END $$;
