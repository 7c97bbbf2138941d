-- What keeps vacuum from removing dead rows in this database. A query's text is left out: it may hold secrets.
SELECT format('process %s (%s)', pid, concat_ws(', ', usename, nullif(application_name, ''), state)) AS holder,
       clock_timestamp() - xact_start AS age, format('SELECT pg_terminate_backend(%s)', pid) AS remedy
FROM pg_stat_activity
WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()
  AND (backend_xid IS NOT NULL OR backend_xmin IS NOT NULL) AND xact_start < clock_timestamp() - $1::interval
UNION ALL
SELECT format('prepared transaction %L', gid), clock_timestamp() - prepared, format('ROLLBACK PREPARED %L', gid)
FROM pg_prepared_xacts
WHERE database = current_database() AND prepared < clock_timestamp() - $1::interval
ORDER BY age DESC
