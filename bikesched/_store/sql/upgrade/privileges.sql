-- Runs at each install and upgrade, once all tables and functions exist.
DO $$
DECLARE
    own pg_class := (SELECT c FROM pg_class c WHERE c.oid = 'bikesched_jobs'::regclass);
    tables regclass[] := :table_names::text[]::regclass[];
    functions regprocedure[] := ARRAY(
        SELECT p.oid FROM pg_proc p WHERE p.pronamespace = own.relnamespace AND p.proname = ANY (:function_names::name[]));
    sequences regclass[] := ARRAY(
        SELECT c.oid FROM pg_depend d JOIN pg_class c ON c.oid = d.objid
        WHERE d.classid = 'pg_class'::regclass AND d.refobjid = ANY (tables::oid[]) AND c.relkind = 'S');
    api_roles regrole[] := ARRAY(
        SELECT r.oid FROM pg_roles r WHERE r.rolname IN ('anon', 'authenticated') AND r.oid <> own.relowner);
    grantee regrole;
    missing text;
BEGIN
    -- What a superuser's upgrade adds belongs to the owner of the rest, who may run nodes and the next upgrade.
    FOR missing IN
        SELECT format('ALTER TABLE %s OWNER TO %s', c.oid::regclass, own.relowner::regrole) FROM pg_class c
        WHERE c.oid = ANY (tables::oid[]) AND c.relowner <> own.relowner
        UNION ALL
        SELECT format('ALTER FUNCTION %s OWNER TO %s', p.oid::regprocedure, own.relowner::regrole) FROM pg_proc p
        WHERE p.oid = ANY (functions::oid[]) AND p.proowner <> own.relowner
    LOOP
        EXECUTE missing;
    END LOOP;

    -- Supabase serves a schema over HTTP as these roles, and its default privileges give them every new object.
    FOREACH grantee IN ARRAY api_roles LOOP
        EXECUTE format('REVOKE ALL ON %s FROM %s', array_to_string(tables || sequences, ', '), grantee);
        EXECUTE format('REVOKE ALL ON FUNCTION %s FROM %s', array_to_string(functions, ', '), grantee);
    END LOOP;
    -- In a schema that is set up for them, they could still call the functions as part of PUBLIC. Whoever may use the
    -- jobs table keeps that right by name.
    IF EXISTS (
        SELECT FROM (SELECT nspacl FROM pg_namespace WHERE oid = own.relnamespace
                     UNION ALL SELECT defaclacl FROM pg_default_acl WHERE defaclnamespace IN (0, own.relnamespace)
                     UNION ALL SELECT own.relacl) AS lists (acl), aclexplode(acl) granted
        WHERE granted.grantee = ANY (api_roles::oid[]) AND has_schema_privilege(granted.grantee, own.relnamespace, 'USAGE')
    ) THEN
        EXECUTE format('REVOKE ALL ON FUNCTION %s FROM PUBLIC', array_to_string(functions, ', '));
        FOR grantee IN
            SELECT r.oid FROM pg_roles r
            WHERE NOT r.rolsuper AND NOT starts_with(r.rolname, 'pg_')
              AND has_table_privilege(r.oid, own.oid, 'SELECT, INSERT, UPDATE, DELETE')  -- any one of them
              AND NOT EXISTS (SELECT FROM unnest(api_roles) api WHERE pg_has_role(api::oid, r.oid, 'USAGE'))
        LOOP
            EXECUTE format('GRANT EXECUTE ON FUNCTION %s TO %s', array_to_string(functions, ', '), grantee);
        END LOOP;
    END IF;

    -- A role that could run a node before an upgrade must also be able to use the tables and functions that it adds.
    FOR missing IN
        WITH node_role AS (
            SELECT granted.grantee AS oid FROM pg_class c, aclexplode(c.relacl) granted
            WHERE c.oid = own.oid AND granted.grantee <> 0
              AND granted.privilege_type IN ('SELECT', 'INSERT', 'UPDATE', 'DELETE')
            GROUP BY 1 HAVING count(DISTINCT granted.privilege_type) = 4
        )
        SELECT format('GRANT SELECT, INSERT, UPDATE, DELETE ON %s TO %s', name, r.oid::regrole)
        FROM node_role r, unnest(tables) name WHERE NOT has_table_privilege(r.oid, name::oid, 'SELECT')
        UNION ALL
        SELECT format('GRANT EXECUTE ON FUNCTION %s TO %s', name, r.oid::regrole)
        FROM node_role r, unnest(functions) name WHERE NOT has_function_privilege(r.oid, name::oid, 'EXECUTE')
    LOOP
        EXECUTE missing;
    END LOOP;
END $$;
