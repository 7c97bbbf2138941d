ALTER TABLE bikesched_migrations ADD COLUMN IF NOT EXISTS oldest_client integer;
ALTER TABLE bikesched_nodes ADD COLUMN IF NOT EXISTS schema_version integer;
