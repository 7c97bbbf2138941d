SELECT format('%I.%I', schemaname, relname) AS name, n_dead_tup AS dead, n_live_tup AS live,
       pg_size_pretty(pg_total_relation_size(relid)) AS size
FROM pg_stat_user_tables
WHERE schemaname = $1 AND starts_with(relname, 'bikesched_') AND n_dead_tup > greatest($2::bigint, n_live_tup)
ORDER BY n_dead_tup DESC
