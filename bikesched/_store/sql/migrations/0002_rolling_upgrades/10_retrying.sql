ALTER TABLE bikesched_jobs ADD COLUMN IF NOT EXISTS ended_by text[];
ALTER TABLE bikesched_steps ADD COLUMN IF NOT EXISTS first_sequence integer;
ALTER TABLE bikesched_idempotency_keys ADD COLUMN IF NOT EXISTS merged boolean;

DO $$
BEGIN
    CREATE TYPE bikesched_retry_change AS (
        root uuid, job_id uuid, step text, kind text, sequence integer, action text, reason text, generation integer,
        new_key boolean, undo_first boolean
    );
EXCEPTION WHEN duplicate_object THEN
END $$;
