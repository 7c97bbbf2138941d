-- Which installation a connection reaches. It raises nothing, so it cannot abort a caller's transaction.
SELECT current_database() || ' ' || (
    SELECT obj_description(c.oid, 'pg_class') FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE n.nspname = $1::text AND c.relname = 'bikesched_jobs') AS installation
