CREATE INDEX bikesched_jobs_diverged ON bikesched_jobs (name, id)
    WHERE divergence IS NOT NULL AND awaiting IS NOT NULL;
