CREATE INDEX bikesched_jobs_group_changes ON bikesched_jobs (group_digest, changed_in)
    WHERE group_digest IS NOT NULL AND ended_at IS NULL AND changed_in IS NOT NULL;
