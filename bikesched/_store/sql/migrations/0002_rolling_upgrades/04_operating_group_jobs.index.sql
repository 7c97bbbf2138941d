CREATE INDEX bikesched_jobs_by_group ON bikesched_jobs (hashtextextended(group_key, 0), state, created_at)
    WHERE group_key IS NOT NULL;
