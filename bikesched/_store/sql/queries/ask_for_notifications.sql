-- See functions/silent_callers.sql. This uses nothing of the schema, since `listen_dsn` may have a role without grants.
SELECT CASE WHEN $2 THEN pg_try_advisory_lock_shared($1::bigint::oid::integer, hashtext('listeners'))
            ELSE NOT pg_advisory_unlock_shared($1::bigint::oid::integer, hashtext('listeners')) END AS asking
