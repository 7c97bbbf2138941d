ALTER TABLE bikesched_jobs ADD COLUMN IF NOT EXISTS cut_short boolean;
