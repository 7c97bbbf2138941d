ALTER TABLE bikesched_jobs
    ADD COLUMN IF NOT EXISTS mark_detail text,
    ADD COLUMN IF NOT EXISTS interrupted boolean;
