-- Functions find their tables by the name that their schema had when they were created. After a rename they would
-- use another installation's. This gives the statements that mend those in this schema, and those that lead to it.
SELECT format('ALTER FUNCTION %s SET search_path = %I, pg_temp', p.oid::regprocedure, n.nspname) AS remedy,
       n.nspname = $1::text AS own
FROM pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace,
     unnest(p.proconfig) AS setting, to_regnamespace(substring(setting FROM '^search_path=(.*), pg_temp$')) AS leads_to
WHERE p.proname >= 'bikesched_' AND p.proname < 'bikesched`' AND 'enable_bitmapscan=off' = ANY (p.proconfig)
  AND starts_with(setting, 'search_path=') AND leads_to IS DISTINCT FROM n.oid
  AND (n.nspname = $1::text OR leads_to = to_regnamespace(quote_ident($1::text)) AND pg_has_role(p.proowner, 'USAGE'))
