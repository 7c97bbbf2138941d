CREATE INDEX bikesched_jobs_by_recurrence ON bikesched_jobs (hashtextextended(recurrence_id, 0), state, created_at)
    WHERE recurrence_id IS NOT NULL;
