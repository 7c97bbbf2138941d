CREATE INDEX bikesched_jobs_unique_changes ON bikesched_jobs (unique_digest, changed_in)
    WHERE unique_digest IS NOT NULL AND ended_at IS NULL;
