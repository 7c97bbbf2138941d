ALTER TABLE bikesched_steps ADD COLUMN IF NOT EXISTS unknown_calls jsonb;
ALTER TABLE bikesched_steps ADD COLUMN IF NOT EXISTS own_fallback_key boolean;
