-- What the current role lacks to run a node on the tables in schema $1, with one object as an example of each.
WITH own AS (
    SELECT c.relnamespace AS schema, c.relowner AS owner FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE n.nspname = $1::text AND c.relname = 'bikesched_jobs'
)
SELECT 'USAGE' AS privilege, 'SCHEMA' AS target, $1::text AS example FROM own
WHERE NOT has_schema_privilege(own.schema, 'USAGE')
UNION ALL
SELECT privilege, 'ALL TABLES IN SCHEMA', min(c.relname::text)
FROM own JOIN pg_class c ON c.relnamespace = own.schema, unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) privilege
WHERE c.relkind = 'r' AND starts_with(c.relname, 'bikesched_') AND NOT has_table_privilege(c.oid, privilege)
  AND (c.relname <> 'bikesched_migrations' OR privilege = 'SELECT')
GROUP BY privilege
UNION ALL
SELECT 'EXECUTE', 'ALL FUNCTIONS IN SCHEMA', min(p.proname::text)
FROM own JOIN pg_proc p ON p.pronamespace = own.schema AND p.proowner = own.owner
WHERE starts_with(p.proname, 'bikesched_') AND NOT has_function_privilege(p.oid, 'EXECUTE')
HAVING count(*) > 0
