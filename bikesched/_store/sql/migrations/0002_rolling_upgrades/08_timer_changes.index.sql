CREATE INDEX bikesched_jobs_timer_changes ON bikesched_jobs (changed_in)
    WHERE wake_at IS NOT NULL AND changed_in IS NOT NULL;
