-- Functions are created in no particular order, so their bodies are checked when they are first called.
SELECT set_config('bikesched.check_function_bodies', current_setting('check_function_bodies'), true),
       set_config('check_function_bodies', 'off', true);

:functions

SELECT set_config('check_function_bodies', current_setting('bikesched.check_function_bodies'), true);

:privileges

INSERT INTO bikesched_migrations (version, oldest_client) VALUES (:version, :oldest_client);

:triggers
