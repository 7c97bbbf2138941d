-- Ending the backends of frozen or cut-off nodes, which would otherwise hold their locks for ever.

CREATE OR REPLACE FUNCTION bikesched_end_backend(pid integer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_terminate_backend(pid);
EXCEPTION WHEN insufficient_privilege THEN  -- bikesched_missing_grants reports it
END $$;

-- A client that falls silent between a statement's Parse and its Bind leaves a backend that counts as active. No
-- timeout of the server's ends that, so its transaction would keep its locks.
CREATE OR REPLACE FUNCTION bikesched_end_stalled_transactions() RETURNS void LANGUAGE plpgsql :settings AS $$
BEGIN
    PERFORM bikesched_end_backend(a.pid) FROM pg_stat_activity a
    WHERE a.datname = current_database() AND a.state = 'active' AND a.wait_event = 'ClientRead'
      AND bikesched_seconds(a.state_change, clock_timestamp())
          > substring(a.application_name FROM '^bikesched timeout ([0-9]+[.][0-9]+)$')::double precision;
END $$;

-- A transaction step names its backend 'bikesched <job id> <run> <nonce>'. These are the one with that tag, and those
-- whose run is over.
CREATE OR REPLACE FUNCTION bikesched_stale_backends(tag text) RETURNS SETOF integer LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
    SELECT a.pid FROM pg_stat_activity a,
         regexp_match(a.application_name, '^bikesched ([0-9a-f]{32}) ([0-9]+) [0-9a-f]{8}$') AS part
    WHERE a.datname = current_database() AND part IS NOT NULL AND (
        a.application_name = tag
        OR (SELECT j.node_id IS NULL OR j.run > part[2]::numeric FROM bikesched_jobs j WHERE j.id = part[1]::uuid));
END $$;

CREATE OR REPLACE FUNCTION bikesched_end_stale_transactions(tag text DEFAULT NULL)
RETURNS void LANGUAGE plpgsql :settings AS $$
BEGIN
    PERFORM bikesched_end_backend(pid) FROM bikesched_stale_backends(tag) pid;
END $$;

-- A node that has asked callers to notify marks its LISTEN connection with an advisory lock. While that connection
-- lives, callers go on notifying, and their commits queue behind each other. See silent_callers.sql.
CREATE OR REPLACE FUNCTION bikesched_end_listener(node uuid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM bikesched_end_backend(l.pid) FROM pg_locks l
    WHERE l.locktype = 'advisory' AND l.objsubid = 1
      AND (l.classid::bigint << 32 | l.objid::bigint) = uuid_hash_extended(node, 0);
END $$;

-- The backends that a lost node has left in a transaction, and that the role of a live node cannot end. Without
-- pg_read_all_stats, a role sees only the name of another role's backend, and so cannot tell that it has stalled.
CREATE OR REPLACE FUNCTION bikesched_missing_grants()
RETURNS TABLE (pid integer, holder text, remedy text) LANGUAGE plpgsql :settings AS $$
BEGIN
    RETURN QUERY
    WITH left_behind AS (
        SELECT stale.pid, '{pg_signal_backend}'::text[] AS needs FROM bikesched_stale_backends(NULL) AS stale (pid)
        UNION ALL
        SELECT a.pid, '{pg_signal_backend,pg_read_all_stats}' FROM pg_stat_activity a
        WHERE a.datname = current_database() AND a.application_name LIKE 'bikesched timeout %'
          AND a.usename IN (SELECT n.role FROM bikesched_nodes n WHERE n.dead AND NOT n.stopped)
    )
    SELECT b.pid, owner.rolname::text, CASE
        WHEN owner.rolsuper THEN format('only a superuser can: SELECT pg_terminate_backend(%s)', b.pid)
        ELSE format('the missing grant is: GRANT %s TO %I', missing.grants, live.rolname) END
    FROM left_behind b
    JOIN pg_stat_activity a ON a.pid = b.pid
    JOIN pg_roles owner ON owner.oid = a.usesysid
    JOIN pg_roles live ON live.rolname IN (SELECT n.role FROM bikesched_nodes n WHERE NOT n.dead)
    CROSS JOIN LATERAL (SELECT string_agg(need, ', ') AS grants FROM unnest(b.needs) need
                        WHERE NOT pg_has_role(live.oid, need, 'USAGE')) missing
    WHERE NOT live.rolsuper
      AND (owner.rolsuper OR missing.grants IS NOT NULL AND NOT pg_has_role(live.oid, owner.oid, 'USAGE'));
END $$;
