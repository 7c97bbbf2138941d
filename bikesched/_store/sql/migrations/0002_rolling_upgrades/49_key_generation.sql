ALTER TABLE bikesched_jobs ADD COLUMN IF NOT EXISTS key_generation integer;
