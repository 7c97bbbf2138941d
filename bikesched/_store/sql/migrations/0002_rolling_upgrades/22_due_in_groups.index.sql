CREATE INDEX bikesched_jobs_due_in_groups ON bikesched_jobs (group_digest, run_at)
    WHERE gate = 'group' AND wake_at IS DISTINCT FROM run_at;
