SELECT privilege, c.relname::text
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace, unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) privilege
WHERE n.nspname = $1::text AND c.relkind = 'r' AND c.relname >= 'bikesched_' AND c.relname < 'bikesched`'
  AND c.relname <> 'bikesched_migrations' AND NOT has_table_privilege(c.oid, privilege)
