-- Which schema this is.

-- The newest row is the schema's version.
CREATE TABLE bikesched_migrations (
    version       integer PRIMARY KEY,
    at            timestamptz DEFAULT now(),
    oldest_client integer  -- the oldest version whose nodes can use this schema
);

-- Tells this installation from any other, so that a caller's connection to another database can be refused.
DO $$ BEGIN EXECUTE format('COMMENT ON TABLE bikesched_jobs IS %L', 'bikesched ' || gen_random_uuid()); END $$;
