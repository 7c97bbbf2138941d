-- Whether any work is in progress, when the next timer is due, and in how many seconds each lane may start a job.
SELECT bikesched_now() AS now,
       poll.inbox OR EXISTS (SELECT FROM bikesched_jobs WHERE state = 'running') AS busy,
       -- A held job is tried again only where the clock stops anyway, or a year would take 100,000 stops.
       least((SELECT min(wake_at) FROM bikesched_jobs
              WHERE divergence IS NULL OR awaiting IS NULL OR wake_at <= bikesched_now()),
             bikesched_next_recurrence()) AS next_timer,
       poll.lanes,
       CASE WHEN poll.lanes = '{}' THEN '{}'
            ELSE (bikesched_allowance(poll.lanes, poll.cursors, NULL)).holds END AS holds
FROM bikesched_poll('{}') poll
