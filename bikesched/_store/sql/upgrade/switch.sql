SELECT set_config('bikesched.security_definers', coalesce(string_agg(
           format('ALTER FUNCTION %s SECURITY DEFINER;', p.oid::regprocedure), ''), ''), true)
FROM pg_proc p JOIN pg_class c ON c.relnamespace = p.pronamespace AND c.oid = 'bikesched_jobs'::regclass
WHERE p.proname IN ('bikesched_schedule', 'bikesched_publish') AND p.prosecdef;

-- Functions are created in no particular order, so their bodies are checked when they are first called.
SELECT set_config('bikesched.check_function_bodies', current_setting('check_function_bodies'), true),
       set_config('check_function_bodies', 'off', true);

:functions

-- Replacing a function resets this, which users may have set so that other roles can schedule through SQL.
DO $$ BEGIN EXECUTE current_setting('bikesched.security_definers'); END $$;

SELECT set_config('check_function_bodies', current_setting('bikesched.check_function_bodies'), true);

:privileges

INSERT INTO bikesched_migrations (version, oldest_client) VALUES (:version, :oldest_client);

:triggers
