-- The steps that wait for limits. Those that need the same budgets form a *line*, in the order of their arrival, and
-- each group of a fair handler has a line of its own. A line is blocked on one budget, which lacks room for its first
-- step, and holds others up only there. So only first steps are ever looked at, however many wait.
--
-- When all its budgets have room, the first step is promised its share of each and is woken. It takes the shares when
-- it runs, so that a rate counts the call when it is made. No step holds one limit while it waits for another, except
-- that one which keeps losing its room keeps a promise. That gives way to earlier steps, so it cannot deadlock.

-- The line that a budget serves next, and the one whose turn that uses. Lines take turns, but those that are not fair
-- pass theirs to whichever of them has the earliest step.
CREATE OR REPLACE FUNCTION bikesched_next_line(budget bytea, OUT next bikesched_limit_lines, OUT turn_of bytea)
LANGUAGE plpgsql AS $$
BEGIN
    SELECT * INTO next FROM bikesched_limit_lines l WHERE l.blocked_on = budget ORDER BY l.turn LIMIT 1;
    turn_of := next.id;
    IF NOT next.fair THEN
        SELECT * INTO next FROM bikesched_limit_lines l WHERE l.blocked_on = budget AND NOT l.fair
        ORDER BY l.first_arrival LIMIT 1;
    END IF;
END $$;

-- Puts a step in line. One that was in line before keeps its `arrival`. `share` names a fair handler's group.
CREATE OR REPLACE FUNCTION bikesched_join_line(
    job uuid, step text, budgets bytea[], costs integer[], places integer[], share text, arrival bigint, lacking bytea
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    line bytea := bikesched_digest(
        (SELECT string_agg(encode(budget, 'hex'), '' ORDER BY budget) FROM unnest(budgets) budget), coalesce(share, ''));
    is_costly boolean := 1 < ANY (costs || places);
BEGIN
    IF arrival IS NULL THEN
        INSERT INTO bikesched_limit_queue AS w VALUES (job, step, line, DEFAULT, bikesched_now(), budgets, costs, places)
        RETURNING w.arrival INTO arrival;
    ELSE
        INSERT INTO bikesched_limit_queue VALUES (job, step, line, arrival, bikesched_now(), budgets, costs, places);
    END IF;
    IF EXISTS (SELECT FROM bikesched_limit_lines l WHERE l.id = line) THEN
        UPDATE bikesched_limit_lines l SET first_arrival = least(l.first_arrival, arrival), costly = l.costly OR is_costly
        WHERE l.id = line AND (l.first_arrival > arrival OR is_costly AND NOT l.costly);
    ELSE
        INSERT INTO bikesched_limit_lines (id, blocked_on, fair, costly, first_arrival, budgets)
        VALUES (line, lacking, share IS NOT NULL, is_costly, arrival, budgets);
        INSERT INTO bikesched_limit_line_budgets SELECT unnest(budgets), line;
    END IF;
END $$;

-- Takes a step out of its line. The caller holds the locks of all its budgets.
CREATE OR REPLACE FUNCTION bikesched_leave_line(waiter bikesched_limit_queue) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    next_arrival bigint;
BEGIN
    DELETE FROM bikesched_limit_queue w WHERE w.job_id = waiter.job_id AND w.step = waiter.step;
    DELETE FROM bikesched_limit_promises p WHERE p.job_id = waiter.job_id AND p.step = waiter.step;
    IF (SELECT l.first_arrival FROM bikesched_limit_lines l WHERE l.id = waiter.line) < waiter.arrival THEN
        RETURN;
    END IF;
    next_arrival := (SELECT w.arrival FROM bikesched_limit_queue w
                     WHERE w.line = waiter.line AND w.arrival > waiter.arrival ORDER BY w.arrival LIMIT 1);
    IF next_arrival IS NULL THEN
        DELETE FROM bikesched_limit_lines l WHERE l.id = waiter.line;
        DELETE FROM bikesched_limit_line_budgets l WHERE l.digest = ANY (waiter.budgets)
          AND l.line BETWEEN waiter.line AND waiter.line;
    ELSE
        UPDATE bikesched_limit_lines l SET first_arrival = next_arrival, moves = 0 WHERE l.id = waiter.line;
    END IF;
END $$;

-- The first of a waiter's other budgets that lacks room for it, or where another line goes first. NULL if none does.
CREATE OR REPLACE FUNCTION bikesched_other_obstacle(line bikesched_limit_lines, waiter bikesched_limit_queue)
RETURNS bytea LANGUAGE plpgsql AS $$
DECLARE
    budget bytea;
    other bikesched_limit_lines;
BEGIN
    FOR n IN 1 .. cardinality(waiter.budgets) LOOP
        budget := waiter.budgets[n];
        CONTINUE WHEN budget = line.blocked_on;
        other := (bikesched_next_line(budget)).next;
        IF (bikesched_budget_wait(budget, waiter.costs[n], waiter.places[n], waiter.arrival) <= bikesched_wake_ahead())
               IS NOT TRUE
           OR (CASE WHEN line.fair OR other.fair THEN other.turn < line.turn ELSE other.first_arrival < waiter.arrival END)
              AND NOT EXISTS (SELECT FROM bikesched_limit_promises p
                              WHERE p.job_id = waiter.job_id AND p.step = waiter.step AND p.digest = budget)
        THEN
            RETURN budget;
        END IF;
    END LOOP;
    RETURN NULL;
END $$;

-- Blocks a line on another budget. Two busy limits might never have room for its first step at the same time, so from
-- its second move on the step keeps its share of the budget that it leaves.
CREATE OR REPLACE FUNCTION bikesched_move_line(line bikesched_limit_lines, waiter bikesched_limit_queue, obstacle bytea)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    n integer := array_position(waiter.budgets, line.blocked_on);
BEGIN
    UPDATE bikesched_limit_lines l SET blocked_on = obstacle, moves = least(l.moves + 1, 100) WHERE l.id = line.id;
    IF line.moves > 0 AND (SELECT b.paused_until > (bikesched_rate_time()).earliest FROM bikesched_budgets b
                           WHERE b.digest = obstacle) IS NOT TRUE THEN
        INSERT INTO bikesched_limit_promises VALUES (
            waiter.job_id, waiter.step, line.blocked_on, waiter.arrival, (bikesched_rate_time()).latest,
            waiter.costs[n], waiter.places[n], true)
        ON CONFLICT DO NOTHING;
    END IF;
END $$;

-- Serves the lines of these locked budgets for as far as there is room, and notes when to look at each again.
CREATE OR REPLACE FUNCTION bikesched_serve_lines(pending bytea[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    ahead double precision := bikesched_wake_ahead();
    rounds_left integer := 500;  -- so that the locks are not held for long
    -- Woken steps can start only after the commit. While a long line is served, their room would lie unused.
    most_woken CONSTANT integer := 25;
    woken integer;
    budget bytea;
    chosen record;
    line bikesched_limit_lines;
    waiter bikesched_limit_queue;
    n integer;
    seconds double precision;
    obstacle bytea;
    soonest double precision;
    job_ids uuid[];
    steps text[];
BEGIN
    WHILE cardinality(pending) > 0 LOOP
        budget := pending[1];
        pending := array_remove(pending, budget);
        DELETE FROM bikesched_limit_holders h WHERE h.digest = budget AND bikesched_node_is_gone(h.node_id);
        pending := pending || bikesched_drop_lapsed_promises(budget);
        UPDATE bikesched_limit_promises p SET cost = 0, places = 0, arrival = p.arrival + bikesched_front_of_line()
        WHERE p.digest = budget AND bikesched_promise_is_idle(p);
        woken := 0;
        LOOP
            chosen := bikesched_next_line(budget);
            line := chosen.next;
            seconds := CASE WHEN line.id IS NOT NULL THEN 0 END;
            rounds_left := rounds_left - 1;
            EXIT WHEN line.id IS NULL OR rounds_left < 0 OR woken = most_woken OR NOT (
                SELECT every(bikesched_try_lock(bikesched_budget_lock(other))) FROM unnest(line.budgets) other);
            SELECT * INTO waiter FROM bikesched_limit_queue w WHERE w.line = line.id AND w.arrival = line.first_arrival;
            n := array_position(waiter.budgets, budget);
            -- A step that cannot run or can never fit is woken with no promise. It asks again if its job does run.
            seconds := CASE WHEN bikesched_can_run_step(waiter.job_id, waiter.step)
                            THEN bikesched_budget_wait(budget, waiter.costs[n], waiter.places[n], waiter.arrival) END;
            IF seconds > ahead THEN
                seconds := seconds - ahead;
                EXIT;
            END IF;
            obstacle := CASE WHEN seconds IS NOT NULL THEN bikesched_other_obstacle(line, waiter) END;
            IF obstacle IS NOT NULL THEN
                PERFORM bikesched_move_line(line, waiter, obstacle);
                pending := pending || obstacle;
                CONTINUE;
            END IF;
            PERFORM bikesched_leave_line(waiter);
            job_ids := job_ids || waiter.job_id;
            steps := steps || waiter.step;
            IF seconds IS NULL THEN
                pending := pending || array_remove(waiter.budgets, budget);  -- it may have kept a share of these
            ELSE
                woken := woken + 1;
                INSERT INTO bikesched_limit_promises
                SELECT waiter.job_id, waiter.step, share.budget, waiter.arrival, (bikesched_rate_time()).latest,
                       share.cost, share.places, false
                FROM unnest(waiter.budgets, waiter.costs, waiter.places) AS share (budget, cost, places);
                UPDATE bikesched_limit_lines l SET turn = DEFAULT WHERE l.id = chosen.turn_of;
            END IF;
        END LOOP;
        soonest := least(soonest, bikesched_look_again(budget, seconds));
    END LOOP;
    PERFORM bikesched_wake_from_line(job_ids, steps) WHERE job_ids IS NOT NULL;
    PERFORM bikesched_notify_timer('limits', bikesched_after(bikesched_now(), soonest)) WHERE soonest < 60;
END $$;

-- Serves the lines of these locked budgets, except those with a row that another transaction has locked. That is rare, so
-- it first tries all at once. Those are looked at again in a second. Returns false if even that could not be noted.
CREATE OR REPLACE FUNCTION bikesched_serve_unlocked_lines(budgets bytea[]) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    budget bytea;
    noted boolean := true;
BEGIN
    IF cardinality(budgets) = 0 THEN
        RETURN true;
    END IF;
    BEGIN
        PERFORM bikesched_serve_lines(budgets);
        RETURN true;
    EXCEPTION WHEN lock_not_available THEN
        PERFORM set_config('lock_timeout', '2ms', true);  -- until the function that the node called returns
    END;
    FOREACH budget IN ARRAY budgets LOOP
        BEGIN
            PERFORM bikesched_serve_lines(ARRAY[budget]);
        EXCEPTION WHEN lock_not_available THEN
            UPDATE bikesched_budgets SET ready_at = bikesched_after((bikesched_rate_time()).earliest, 1)
            WHERE digest = (SELECT b.digest FROM bikesched_budgets b WHERE b.digest = budget FOR UPDATE SKIP LOCKED);
            noted := noted AND FOUND;
            PERFORM bikesched_notify_timer('limits', bikesched_after(bikesched_now(), 1));
        END;
    END LOOP;
    RETURN noted;
END $$;

-- Notes when a budget's lines may move: never if `seconds` is infinite, and NULL if it has none. Returns the seconds if
-- the nodes must be notified of them.
CREATE OR REPLACE FUNCTION bikesched_look_again(budget bytea, seconds double precision)
RETURNS double precision LANGUAGE plpgsql AS $$
DECLARE
    steady timestamptz := (bikesched_rate_time()).earliest;
    ready timestamptz;
BEGIN
    IF seconds > 2 AND (SELECT true FROM bikesched_limit_promises p WHERE p.digest = budget LIMIT 1) THEN
        seconds := 2;  -- it may lapse, or become idle
    END IF;
    ready := CASE WHEN seconds = 'Infinity' THEN 'infinity' WHEN seconds = 0 THEN '-infinity'
                  ELSE bikesched_after(steady, seconds) END;
    -- An earlier look does no harm. Each step that joins a long line would otherwise write a time again.
    UPDATE bikesched_budgets b SET ready_at = ready WHERE b.digest = budget AND b.ready_at IS DISTINCT FROM ready
      AND (b.ready_at > steady AND b.ready_at <= ready + interval '1 ms') IS NOT TRUE;
    RETURN CASE WHEN FOUND THEN seconds END;
END $$;

-- Wakes steps that have left their lines. Each job is due from when it was created, so that what is promised to
-- it does not lie unused behind a backlog. A job that is locked, or still running, is left to the inbox.
CREATE OR REPLACE FUNCTION bikesched_wake_from_line(job_ids uuid[], steps text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    suspended uuid[] := ARRAY(
        SELECT j.id FROM bikesched_jobs j WHERE j.id = ANY (job_ids) AND j.awaiting IS NOT NULL AND j.divergence IS NULL
        FOR NO KEY UPDATE SKIP LOCKED);
    woken record;
BEGIN
    suspended := bikesched_without(suspended, bikesched_skip_locked_steps(job_ids, steps));
    WITH due AS (
        UPDATE bikesched_steps s SET state = 'due' FROM unnest(job_ids, steps) AS given (job_id, step)
        WHERE given.job_id = ANY (suspended) AND s.job_id = ANY (ARRAY[given.job_id])
          AND s.name BETWEEN given.step AND given.step AND bikesched_waits_for_limit(s.state, s.kind, s.wake_at)
        RETURNING s.job_id, s.name
    )
    SELECT array_agg(id) AS ids, array_agg(least(created_at, bikesched_now())) AS due INTO woken FROM (
        SELECT DISTINCT j.id, j.created_at FROM due d, bikesched_jobs_by_id(ARRAY[d.job_id]) j
        WHERE d.name = ANY (j.awaiting)) job;
    PERFORM bikesched_notify_running_waiters(job_ids), bikesched_enqueue(woken.ids, woken.due),
            bikesched_add_to_inbox('job', NULL, ARRAY(
                SELECT j.id FROM bikesched_jobs j
                WHERE j.id = ANY (bikesched_without(job_ids, suspended)) AND j.ended_at IS NULL));
END $$;

-- A step that calls a function waits either until its next attempt, or with no time for a limit.
CREATE OR REPLACE FUNCTION bikesched_waits_for_limit(state text, kind text, wake_at timestamptz) RETURNS boolean
IMMUTABLE RETURN state = 'waiting' AND wake_at IS NULL AND kind IN ('step', 'transaction', 'compensation');

-- Makes those of these steps due that wait for a limit and are no longer in line. Callers hold the jobs' locks.
CREATE OR REPLACE FUNCTION bikesched_settle_limit_waits(job_ids uuid[], names text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE bikesched_steps s SET state = 'due' FROM unnest(job_ids, names) AS given (job_id, name)
    WHERE s.job_id = ANY (ARRAY[given.job_id]) AND s.name BETWEEN given.name AND given.name
      AND bikesched_waits_for_limit(s.state, s.kind, s.wake_at)
      AND (SELECT true FROM bikesched_limit_queue w WHERE w.job_id = s.job_id AND w.step = s.name) IS NULL;
END $$;
