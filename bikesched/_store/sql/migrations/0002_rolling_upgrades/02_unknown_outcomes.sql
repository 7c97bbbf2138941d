ALTER TABLE bikesched_steps ADD COLUMN IF NOT EXISTS unknown_calls jsonb;
