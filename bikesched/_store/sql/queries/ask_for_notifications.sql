-- See functions/silent_callers.sql. This uses nothing of the schema, since `listen_dsn` may have a role without grants.
SELECT CASE WHEN $2 THEN pg_try_advisory_lock_shared($1::bigint::oid::integer, hashtext('listeners'))
            ELSE NOT pg_advisory_unlock_shared($1::bigint::oid::integer, hashtext('listeners')) END AS asking,
       pg_try_advisory_lock_shared(uuid_hash_extended($3, 0))  -- so that bikesched_end_listener finds this backend
