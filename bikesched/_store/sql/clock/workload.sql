-- Whether any work is in progress, when the next timer is due, and in how many seconds each lane may start a job.
WITH clock (last_read) AS MATERIALIZED (
    -- The clock stands still, so rates need no check of it.
    SELECT bikesched_now() WHERE set_config('bikesched.clock_offset', bikesched_clock_offset()::text, true) IS NOT NULL
)
SELECT (SELECT last_read FROM clock) AS now,
       poll.inbox OR EXISTS (SELECT FROM bikesched_jobs WHERE state = 'running') AS busy,
       -- A held job is tried again only where the clock stops anyway, or a year would take 100,000 stops.
       least((SELECT min(wake_at) FROM bikesched_jobs
              WHERE divergence IS NULL OR awaiting IS NULL OR wake_at <= bikesched_now()),
             bikesched_next_recurrence(), bikesched_after((SELECT last_read FROM clock), bikesched_next_limit())) AS next_timer,
       poll.lanes,
       CASE WHEN poll.lanes = '{}' THEN '{}'
            ELSE (bikesched_allowance(poll.lanes, poll.cursors, NULL)).holds END AS holds
FROM bikesched_poll('{}') poll
