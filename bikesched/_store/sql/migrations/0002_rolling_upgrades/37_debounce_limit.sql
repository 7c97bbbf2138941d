ALTER TABLE bikesched_jobs ADD COLUMN IF NOT EXISTS debounce_limit double precision;
