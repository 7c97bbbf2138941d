SELECT current_setting('server_version') AS version, current_setting('fsync') AS fsync,
       current_setting('synchronous_commit') AS synchronous_commit, current_setting('autovacuum') AS autovacuum,
       pg_has_role('pg_read_all_stats', 'USAGE') AS sees_all_sessions
