CREATE INDEX bikesched_jobs_wake_times ON bikesched_jobs (wake_at, id) WHERE wake_at IS NOT NULL;
