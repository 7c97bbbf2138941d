SELECT chosen.schema, quote_ident(current_user) AS role,
       current_setting('server_version_num')::integer AS version,
       current_setting('server_encoding') AS encoding, current_setting('transaction_isolation') AS isolation,
       EXISTS (SELECT FROM pg_class c WHERE c.relnamespace = n.oid AND c.relname = 'bikesched_migrations') AS has_tables
FROM (SELECT coalesce($1::text, current_schema())) AS chosen (schema)
LEFT JOIN pg_namespace n ON n.nspname = chosen.schema
