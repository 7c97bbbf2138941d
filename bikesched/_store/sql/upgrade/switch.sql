-- Functions are created in no particular order, so their bodies are checked when they are first called.
SELECT set_config('bikesched.check_function_bodies', current_setting('check_function_bodies'), true),
       set_config('check_function_bodies', 'off', true);

:functions

SELECT set_config('check_function_bodies', current_setting('bikesched.check_function_bodies'), true);

-- A role that could run a node before an upgrade must also be able to use the tables and functions that it adds.
DO $$
DECLARE
    own_schema oid := (SELECT relnamespace FROM pg_class WHERE oid = 'bikesched_jobs'::regclass);
    missing text;
BEGIN
    FOR missing IN
        WITH node_role AS (
            SELECT r.oid, r.rolname FROM pg_class c, aclexplode(c.relacl) granted, pg_roles r
            WHERE c.oid = 'bikesched_jobs'::regclass AND r.oid = granted.grantee
              AND granted.privilege_type IN ('SELECT', 'INSERT', 'UPDATE', 'DELETE')
            GROUP BY 1, 2 HAVING count(DISTINCT granted.privilege_type) = 4
        )
        SELECT format('GRANT SELECT, INSERT, UPDATE, DELETE ON %I TO %I', name, r.rolname)
        FROM node_role r, unnest(:table_names::text[]) name
        WHERE NOT has_table_privilege(r.oid, name, 'SELECT')
        UNION ALL
        SELECT format('GRANT EXECUTE ON FUNCTION %s TO %I', p.oid::regprocedure, r.rolname)
        FROM node_role r, pg_proc p
        WHERE p.pronamespace = own_schema AND p.proname = ANY (:function_names::name[])
          AND NOT has_function_privilege(r.oid, p.oid, 'EXECUTE')
    LOOP
        EXECUTE missing;
    END LOOP;
END $$;

INSERT INTO bikesched_migrations (version, oldest_client) VALUES (:version, :oldest_client);

:triggers
