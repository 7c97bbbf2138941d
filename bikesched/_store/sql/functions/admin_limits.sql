-- What operators see of limits: their use, their pauses and who waits.

-- Up to `wanted` budgets and handlers with limits, those with most waiters first. Of a limit with many keys it reads a
-- sample, which has the keys that steps wait for. A limit that is not in use is listed only by its name. It only reads,
-- so it goes by the clock as last checked.
CREATE OR REPLACE FUNCTION bikesched_list_limits(only_name text, wanted integer) RETURNS TABLE (info text)
LANGUAGE plpgsql :settings AS $$
DECLARE
    clock_offset interval := bikesched_clock_offset();
    steady timestamptz := bikesched_now() - clock_offset;
BEGIN
    RETURN QUERY
    WITH sample AS (
        SELECT b.* FROM bikesched_limits l CROSS JOIN LATERAL (
            SELECT * FROM bikesched_budgets b WHERE b.digest = bikesched_budget_digest(l.name, NULL)
            UNION ALL (SELECT * FROM bikesched_budgets b WHERE b.name = l.name LIMIT wanted)) b
        WHERE l.name = coalesce(only_name, l.name)
        UNION (SELECT * FROM bikesched_budgets b WHERE b.ready_at IS NOT NULL AND b.name = coalesce(only_name, b.name)
               ORDER BY b.ready_at LIMIT wanted)
    ), listed AS (
        SELECT 'limit' AS kind, l.name, b.key, l.rate_count, l.rate_per, l.concurrency, b.digest,
               (SELECT coalesce(sum(h.places), 0) FROM bikesched_limit_holders h
                WHERE h.digest = b.digest AND NOT bikesched_node_is_gone(h.node_id)) AS running,
               CASE WHEN b.paused_until > steady THEN b.paused_until + clock_offset END AS paused_until, line.*
        FROM bikesched_limits l LEFT JOIN sample b ON b.name = l.name CROSS JOIN bikesched_waiters_of(b.digest) line
        WHERE l.name = only_name OR only_name IS NULL AND b.digest IS NOT NULL
        UNION ALL
        SELECT 'handler', h.name, NULL, h.rate_count, h.rate_per, h.concurrency, bikesched_digest(h.name, ''),
               (SELECT count(*) FROM bikesched_jobs j WHERE j.state = 'running' AND j.name = h.name), NULL,
               coalesce(backlog.due, 0), backlog.age, '[]'
        FROM bikesched_limited_handlers() h LEFT JOIN (
            SELECT b.name, sum(b.due)::bigint AS due, max(b.oldest_due_age) AS age FROM bikesched_backlog(false) b GROUP BY 1
        ) backlog ON backlog.name = h.name
        WHERE h.name = coalesce(only_name, h.name) AND coalesce(h.concurrency, h.rate_count) IS NOT NULL
    )
    SELECT json_build_object(
        'kind', x.kind, 'name', x.name, 'key', x.key, 'rate_count', x.rate_count, 'rate_per', x.rate_per,
        'used', CASE WHEN x.rate_count IS NOT NULL
                     THEN bikesched_rate_used(x.digest, steady - bikesched_rate_span(x.rate_per)) END,
        'concurrency', x.concurrency, 'running', CASE WHEN x.concurrency IS NOT NULL THEN x.running END,
        'paused_until', bikesched_utc(x.paused_until), 'waiting', x.waiting, 'longest_wait', x.longest_wait,
        'waiters', x.waiters)::text
    FROM listed x ORDER BY x.waiting DESC, x.paused_until, x.key IS NOT NULL, x.name, x.key LIMIT wanted;
END $$;

-- How many steps wait with a need of this budget, up to a bound; the seconds that the first has waited; and the first ten.
CREATE OR REPLACE FUNCTION bikesched_waiters_of(
    budget bytea, OUT waiting bigint, OUT longest_wait double precision, OUT waiters json
) LANGUAGE plpgsql AS $$
BEGIN
    WITH waiter AS (
        SELECT w.*, job.name, greatest(w.costs[n], w.places[n]) AS cost FROM bikesched_limit_line_budgets l
        CROSS JOIN LATERAL (SELECT * FROM bikesched_limit_queue w WHERE w.line = l.line ORDER BY w.arrival OFFSET 0) w
        -- The step of a job that has ended stays in line until it is first.
        CROSS JOIN LATERAL (SELECT j.name FROM bikesched_jobs j WHERE j.id = w.job_id AND j.ended_at IS NULL OFFSET 0) job
        CROSS JOIN array_position(w.budgets, budget) n
        WHERE l.digest = budget LIMIT 10000
    )
    SELECT count(*), bikesched_seconds(min(since), bikesched_now()), (
        SELECT coalesce(json_agg(json_build_object(
            'job_id', job_id, 'name', name, 'step', step, 'cost', cost, 'since', bikesched_utc(since))), '[]')
        FROM (SELECT * FROM waiter ORDER BY arrival LIMIT 10) first)
    INTO waiting, longest_wait, waiters FROM waiter;
END $$;

-- Ends the pause of a limit, or of one key's copy. Returns whether it had one, or NULL if no limit has that name.
CREATE OR REPLACE FUNCTION bikesched_resume_limit(limit_name text, limit_key text) RETURNS boolean
LANGUAGE plpgsql :settings AS $$
DECLARE
    budget bytea := bikesched_budget_digest(limit_name, limit_key);
BEGIN
    PERFORM bikesched_lock_budgets(ARRAY[budget]);
    UPDATE bikesched_budgets b
    SET paused_until = NULL, ready_at = CASE WHEN b.ready_at IS NOT NULL THEN timestamptz '-infinity' END
    WHERE b.digest = budget AND b.paused_until > bikesched_now() - bikesched_clock_offset();
    IF NOT FOUND THEN
        RETURN (SELECT false FROM bikesched_limits l WHERE l.name = limit_name);
    END IF;
    PERFORM bikesched_notify(E'limits\n0');
    RETURN true;
END $$;
