ALTER TABLE bikesched_jobs ADD COLUMN IF NOT EXISTS new_attempt boolean;
