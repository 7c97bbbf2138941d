-- bikesched_schedule gains an argument, which makes it a new function. That one gets the old one's grants and SECURITY
-- DEFINER here, and its body with all other functions. If users' objects depend on the old one, it stays under another
-- name and passes its calls on, with the caller's rights.
DO $$
DECLARE
    home regnamespace := (SELECT relnamespace FROM pg_class WHERE oid = 'bikesched_jobs'::regclass);
    old pg_proc := (SELECT p FROM pg_proc p
                    WHERE p.pronamespace = home AND p.proname = 'bikesched_schedule' AND p.pronargs = 15);
    security text := CASE WHEN old.prosecdef THEN 'SECURITY DEFINER' ELSE '' END;
    new_function text := format('%s.bikesched_schedule(%s, interval)', home, oidvectortypes(old.proargtypes));
    statement text;
BEGIN
    IF old.oid IS NULL THEN
        RETURN;
    END IF;
    EXECUTE format('ALTER FUNCTION %s RENAME TO bikesched_schedule_v1', old.oid::regprocedure);
    EXECUTE format('CREATE FUNCTION %s RETURNS uuid LANGUAGE sql %s AS %L', new_function, security, 'SELECT NULL::uuid');
    FOR statement IN
        SELECT format(change.command, new_function, coalesce(nullif(acl.grantee, 0)::regrole::text, 'PUBLIC'),
                      CASE WHEN acl.is_grantable THEN 'WITH GRANT OPTION' END)
        FROM pg_proc p, LATERAL (VALUES
            (1, 'REVOKE ALL ON FUNCTION %s FROM %s', coalesce(p.proacl, acldefault('f', p.proowner))),
            (2, 'GRANT EXECUTE ON FUNCTION %s TO %s %s', coalesce(old.proacl, acldefault('f', old.proowner)))
        ) AS change (n, command, list), aclexplode(change.list) acl
        WHERE p.oid = new_function::regprocedure AND p.proacl IS DISTINCT FROM old.proacl ORDER BY change.n
    LOOP
        EXECUTE statement;
    END LOOP;
    BEGIN
        EXECUTE format('DROP FUNCTION %s', old.oid::regprocedure);
    EXCEPTION WHEN dependent_objects_still_exist THEN
        EXECUTE format(
            'CREATE OR REPLACE FUNCTION %s.bikesched_schedule_v1(%s) RETURNS uuid LANGUAGE plpgsql AS %L',
            home, pg_get_function_arguments(old.oid),
            format('BEGIN RETURN %s.bikesched_schedule(%s); END', home,
                   (SELECT string_agg('$' || n, ', ' ORDER BY n) FROM generate_series(1, old.pronargs) n)));
    END;
END $$;
