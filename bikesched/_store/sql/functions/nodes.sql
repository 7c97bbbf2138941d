-- Nodes: heartbeats, polling for work, and recovering the jobs of dead nodes. Liveness uses clock_timestamp(), not
-- bikesched_now(), so that a shifted test clock does not expire nodes.

-- The seconds until the node times out, by its row or, while that is locked, by its activity.
CREATE OR REPLACE FUNCTION bikesched_expires_in(node uuid, seen_at timestamptz, expires_at timestamptz)
RETURNS double precision LANGUAGE plpgsql :settings AS $$
DECLARE
    clock timestamptz := clock_timestamp();
    -- The clock was checked when the statement began, and may have stepped forward since.
    moment timestamptz := least(clock, statement_timestamp() + interval '0.1 s');
    timeout interval := expires_at - seen_at;
BEGIN
    IF expires_at <= moment THEN
        expires_at := greatest(expires_at, timeout + (
            SELECT max(a.at) FROM bikesched_activity a
            WHERE a.at > greatest(seen_at, moment - timeout) AND a.at <= clock AND a.node_id = node));
    END IF;
    RETURN bikesched_seconds(moment, expires_at);
END $$;

CREATE OR REPLACE FUNCTION bikesched_is_beating(node uuid, seen_at timestamptz, expires_at timestamptz)
RETURNS boolean RETURN bikesched_expires_in(node, seen_at, expires_at) > 0;

-- Records a heartbeat. Returns whether the node had been declared dead, and the seconds until the next node expires.
CREATE OR REPLACE FUNCTION bikesched_heartbeat(
    node uuid, node_name text, process integer, slot_count integer, queue_names text[], handler_names text[],
    timeout double precision, keep double precision, keep_failed double precision,
    running_count integer, started integer, succeeded integer, failed integer, queue_delay double precision,
    client_version integer,
    OUT was_dead boolean, OUT next_death double precision
) LANGUAGE plpgsql :settings AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    locked boolean;
BEGIN
    -- Another transaction may have locked the row of this live node. Then its activity alone shows that it beats.
    IF EXISTS (SELECT FROM bikesched_nodes n WHERE n.id = node FOR UPDATE SKIP LOCKED) THEN
        locked := false;
    ELSE
        locked := EXISTS (SELECT FROM bikesched_nodes n
                          WHERE n.id = node AND NOT n.dead AND bikesched_is_beating(n.id, n.seen_at, n.expires_at));
    END IF;
    was_dead := false;
    IF NOT locked THEN
        was_dead := coalesce((SELECT n.dead FROM bikesched_nodes n WHERE n.id = node FOR UPDATE), true);
        INSERT INTO bikesched_nodes AS n (
            id, name, pid, slots, running, queues, handlers, started_at, seen_at, expires_at, retention,
            failed_retention, schema_version, role)
        VALUES (node, node_name, process, slot_count, running_count, queue_names, handler_names, moment, moment,
                bikesched_after(moment, timeout), keep, keep_failed, client_version, current_user)
        ON CONFLICT (id) DO UPDATE
        SET seen_at = excluded.seen_at, expires_at = excluded.expires_at, dead = false,
            running = excluded.running, stalled_by = NULL, stalled_at = NULL,
            handlers = CASE WHEN n.handlers = handler_names THEN n.handlers ELSE handler_names END;
    END IF;
    IF locked OR started + succeeded + failed > 0 THEN
        INSERT INTO bikesched_activity VALUES (moment, node, started, succeeded, failed, queue_delay);
    END IF;
    PERFORM bikesched_end_stalled_transactions();
    next_death := bikesched_next_node_expiry();
END $$;

CREATE OR REPLACE FUNCTION bikesched_next_node_expiry() RETURNS double precision
RETURN (SELECT min(bikesched_expires_in(id, seen_at, expires_at)) FROM bikesched_nodes WHERE NOT dead);

-- Takes back the jobs of dead nodes.
-- Also returns the jobs that run on `node` itself, which may have lost the reply to a claim.
CREATE OR REPLACE FUNCTION bikesched_recover(
    node uuid, OUT recovered integer, OUT next_in double precision,
    OUT own_ids uuid[], OUT own_runs integer[], OUT own_names text[], OUT reads bigint
) LANGUAGE plpgsql :settings AS $$
DECLARE
    found_running record;
BEGIN
    UPDATE bikesched_nodes gone
    SET dead = true,
        interrupted = ARRAY(SELECT j.id FROM bikesched_jobs j WHERE j.state = 'running' AND j.node_id = gone.id)
    WHERE id IN (
        SELECT n.id FROM bikesched_nodes n WHERE NOT n.dead AND NOT bikesched_is_beating(n.id, n.seen_at, n.expires_at)
        FOR UPDATE SKIP LOCKED);
    reads := bikesched_index_reads('bikesched_jobs_shelves');
    SELECT array_agg(id) FILTER (WHERE orphan) AS ids, array_agg(run) FILTER (WHERE orphan) AS runs,
           array_agg(id) FILTER (WHERE node_id = node) AS own_ids,
           array_agg(run) FILTER (WHERE node_id = node) AS own_runs,
           array_agg(name) FILTER (WHERE node_id = node) AS own_names
    INTO found_running FROM (
        SELECT j.id, j.run, j.name, j.node_id,
               j.node_id NOT IN (SELECT n.id FROM bikesched_nodes n  -- one that is locked was not marked as dead
                                 WHERE NOT n.dead AND bikesched_is_beating(n.id, n.seen_at, n.expires_at)) AS orphan
        FROM bikesched_jobs j WHERE j.state = 'running') running;
    reads := bikesched_index_reads('bikesched_jobs_shelves') - reads;
    own_ids := found_running.own_ids;
    own_runs := found_running.own_runs;
    own_names := found_running.own_names;
    recovered := 0;
    next_in := bikesched_next_node_expiry();
    IF found_running.ids IS NOT NULL THEN
        recovered := bikesched_take_back(found_running.ids, found_running.runs);
        IF recovered < cardinality(found_running.ids) THEN
            next_in := 0;
        END IF;
    END IF;
    PERFORM bikesched_end_stale_transactions();
END $$;

-- Marks a node as stopped, and releases the jobs that it still has without counting an attempt or a crash.
CREATE OR REPLACE FUNCTION bikesched_leave(node uuid) RETURNS void LANGUAGE plpgsql :settings AS $$
BEGIN
    PERFORM bikesched_finish(node, array_agg(DISTINCT j.name), '{}', '{}', '{}', jsonb_agg(jsonb_build_object(
        'id', j.id, 'run', j.run, 'kind', 'released', 'has_failure_handler', true))::text)
    FROM bikesched_jobs j WHERE j.state = 'running' AND j.node_id = node;
    UPDATE bikesched_nodes n SET dead = true, stopped = true, expires_at = clock_timestamp()
    WHERE n.id = (SELECT id FROM bikesched_nodes WHERE id = node FOR UPDATE SKIP LOCKED);  -- or else it times out
END $$;

-- The poll, which makes up for lost notifications. Returns each lane's cursor, which of the `running` jobs were
-- cancelled or deleted, whether the inbox has entries, the seconds until the next timer, and how many dead index
-- entries it walked over.
CREATE OR REPLACE FUNCTION bikesched_poll(
    running uuid[], OUT lanes text[], OUT cursors bytea[], OUT cancelled uuid[], OUT inbox boolean,
    OUT next_timer double precision, OUT reads bigint
) LANGUAGE plpgsql :settings AS $$
BEGIN
    reads := bikesched_index_reads('bikesched_jobs_claimable');
    WITH RECURSIVE first_job (lane, sort_key) AS (
        SELECT '' COLLATE "C", NULL::bytea
        UNION ALL
        SELECT next.* FROM first_job CROSS JOIN LATERAL (
            SELECT j.lane, bikesched_sort_key(j.priority, j.run_at, j.id) FROM bikesched_jobs j
            WHERE j.lane > first_job.lane ORDER BY 1, 2 LIMIT 1) next
    )
    SELECT coalesce(array_agg(lane), '{}'), coalesce(array_agg(sort_key), '{}')
    INTO lanes, cursors FROM first_job WHERE lane <> '';
    reads := bikesched_index_reads('bikesched_jobs_claimable') - reads - cardinality(lanes);
    cancelled := ARRAY(SELECT id FROM unnest(running) id
                       WHERE (SELECT j.ending IS NULL FROM bikesched_jobs j WHERE j.id = id.id) IS NOT TRUE);
    inbox := bikesched_next_inbox_entries(1) <> '{}';
    next_timer := bikesched_next_timer();
END $$;
