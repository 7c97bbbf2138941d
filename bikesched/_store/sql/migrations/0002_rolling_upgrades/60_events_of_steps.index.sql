CREATE UNIQUE INDEX bikesched_steps_events ON bikesched_steps (event_id, job_id) WHERE event_id IS NOT NULL;
