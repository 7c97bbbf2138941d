ALTER TABLE bikesched_jobs
    ADD COLUMN IF NOT EXISTS cohort integer,
    ADD COLUMN IF NOT EXISTS blame integer;
ALTER TABLE bikesched_nodes
    ADD COLUMN IF NOT EXISTS role text,
    ADD COLUMN IF NOT EXISTS stalled_by uuid,
    ADD COLUMN IF NOT EXISTS stalled_at text;
