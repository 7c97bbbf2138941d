CREATE INDEX bikesched_jobs_running_changes ON bikesched_jobs (name, changed_in)
    WHERE node_id IS NOT NULL AND changed_in IS NOT NULL;
