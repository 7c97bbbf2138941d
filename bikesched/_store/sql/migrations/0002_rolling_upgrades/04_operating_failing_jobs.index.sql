CREATE INDEX bikesched_jobs_failing ON bikesched_jobs (created_at) WHERE error IS NOT NULL AND ended_at IS NULL;
