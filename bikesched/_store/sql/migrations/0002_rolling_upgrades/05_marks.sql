ALTER TABLE bikesched_jobs
    ADD COLUMN IF NOT EXISTS mark text[],
    ADD COLUMN IF NOT EXISTS mark_sequence integer,
    ADD COLUMN IF NOT EXISTS divergence text,
    ADD COLUMN IF NOT EXISTS changes_accepted boolean;
