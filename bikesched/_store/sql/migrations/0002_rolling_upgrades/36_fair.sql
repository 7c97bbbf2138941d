ALTER TABLE bikesched_handlers ADD COLUMN IF NOT EXISTS fair boolean NOT NULL DEFAULT false;
