ALTER TABLE bikesched_rivals ADD COLUMN IF NOT EXISTS revision bigint NOT NULL DEFAULT 0,
    DROP CONSTRAINT bikesched_rivals_pkey, ADD PRIMARY KEY (name, revision, lane);
