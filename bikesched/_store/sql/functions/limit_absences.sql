-- Steps that are promised their room and do not come for it, because a transaction has locked their jobs or their
-- node does not respond. Each leaves the room idle for five seconds, and one cause often holds many steps of a line.
-- So the first lapse takes all such steps out of the lines of limit_lines.sql.

-- Takes those steps out of a budget's lines whose jobs are locked, or are running on one of the `silent_nodes`, and
-- wakes them. They ask again when they can. Returns the budgets that they needed.
CREATE OR REPLACE FUNCTION bikesched_dismiss_absent_steps(budget bytea, silent_nodes uuid[])
RETURNS bytea[] LANGUAGE plpgsql AS $$
DECLARE
    most_examined CONSTANT integer := 5000;  -- so that the locks are not held for long
    waiters bikesched_limit_queue[] := ARRAY(
        SELECT ahead.waiter FROM bikesched_limit_lines l CROSS JOIN LATERAL (
            SELECT w AS waiter, row_number() OVER (ORDER BY w.arrival) AS rank FROM bikesched_limit_queue w
            WHERE w.line = l.id ORDER BY w.arrival LIMIT most_examined) ahead
        WHERE l.blocked_on = budget ORDER BY ahead.rank, l.turn LIMIT most_examined);
    job_ids uuid[] := ARRAY(SELECT w.job_id FROM unnest(waiters) w);
    steps text[] := ARRAY(SELECT w.step FROM unnest(waiters) w);
    running uuid[] := ARRAY(SELECT j.id FROM bikesched_jobs_by_id(job_ids) j WHERE j.node_id = ANY (silent_nodes));
    absent uuid[] := running || bikesched_skip_locked_jobs(job_ids) || bikesched_skip_locked_steps(job_ids, steps);
    waiter bikesched_limit_queue;
BEGIN
    waiters := ARRAY(
        SELECT w FROM unnest(waiters) w WHERE w.job_id IN (SELECT unnest(absent))
          AND (SELECT every(bikesched_try_lock(bikesched_budget_lock(other))) FROM unnest(w.budgets) other)
        ORDER BY w.arrival DESC);  -- from the back, so that each line's row is written once
    FOREACH waiter IN ARRAY waiters LOOP
        PERFORM bikesched_leave_line(waiter);
    END LOOP;
    -- The node may be well, and only one of its handlers slow. An empty promise keeps the place of a step that comes.
    INSERT INTO bikesched_limit_promises
    SELECT w.job_id, w.step, budget, w.arrival, (bikesched_rate_time()).latest, 0, 0, false
    FROM unnest(waiters) w WHERE w.job_id = ANY (running);
    PERFORM bikesched_wake_from_line(array_agg(w.job_id), array_agg(w.step)) FROM unnest(waiters) w HAVING count(*) > 0;
    RETURN ARRAY(SELECT DISTINCT unnest(w.budgets) FROM unnest(waiters) w);
END $$;

-- Deletes a locked budget's promises that have lapsed. Returns the other budgets whose lines may move because of that.
CREATE OR REPLACE FUNCTION bikesched_drop_lapsed_promises(budget bytea) RETURNS bytea[] LANGUAGE plpgsql AS $$
DECLARE
    missed uuid[];  -- the jobs that seem able to run, and have left their room idle
BEGIN
    WITH lapsed AS (
        DELETE FROM bikesched_limit_promises p WHERE p.digest = budget AND bikesched_promise_has_lapsed(p) RETURNING p.*
    )
    SELECT array_agg(p.job_id) INTO missed FROM lapsed p
    WHERE NOT p.kept AND (p.cost > 0 OR p.places > 0) AND bikesched_can_run_step(p.job_id, p.step);
    IF missed IS NULL THEN
        RETURN NULL;
    END IF;
    RETURN array_remove(
        bikesched_dismiss_absent_steps(budget, ARRAY(SELECT j.node_id FROM bikesched_jobs_by_id(missed) j)), budget);
END $$;
