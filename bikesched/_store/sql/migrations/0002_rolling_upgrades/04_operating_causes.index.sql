CREATE INDEX bikesched_jobs_causes ON bikesched_jobs (bikesched_error_cause(error), state, created_at)
    WHERE error IS NOT NULL AND ended_at IS NOT NULL;
