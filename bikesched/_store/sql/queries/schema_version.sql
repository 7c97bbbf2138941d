-- Version 1 has no oldest_client column, and serves only itself.
SELECT m.version, coalesce((to_jsonb(m)->>'oldest_client')::integer, m.version) AS oldest_client
FROM bikesched_migrations m ORDER BY m.version DESC LIMIT 1
