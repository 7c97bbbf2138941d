ALTER TABLE bikesched_jobs ADD COLUMN IF NOT EXISTS after_failure text[];
