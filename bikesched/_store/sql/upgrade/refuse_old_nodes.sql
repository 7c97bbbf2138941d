-- Raises if a node is running that could not work on the new schema. One that was killed a moment ago still looks
-- alive, so this waits for its next heartbeat, or until it has missed two. Version 1 has no schema_version column.
DO $$
DECLARE
    began timestamptz := clock_timestamp();
    old record;
BEGIN
    LOOP
        SELECT count(*) AS count, string_agg(format('%s (pid %s)', n.name, n.pid), ', ') AS names,
               max(n.seen_at) AS seen_at
        INTO old FROM bikesched_nodes n
        WHERE NOT n.dead AND clock_timestamp() < n.seen_at + (n.expires_at - n.seen_at) * 0.3
          AND coalesce((to_jsonb(n)->>'schema_version')::integer, 1) < :oldest_client;
        EXIT WHEN old.count = 0;
        IF old.seen_at > began THEN
            RAISE object_in_use USING MESSAGE = format(
                'cannot upgrade bikesched''s tables in schema %L while nodes of a release that cannot use the new '
                'ones are running: %s. Stop those nodes, and try again',
                current_schema(), old.names);
        END IF;
        PERFORM pg_sleep(0.05);
    END LOOP;
END $$;
