-- Nodes: heartbeats, polling for work, and recovering the jobs of dead nodes. The database's clock may step, so it does
-- not decide who is dead. A node times the silence of the others on its own clock: see _node/peers.py.
-- Beats use clock_timestamp(), not bikesched_now(), so that a shifted test clock does not expire nodes.

CREATE OR REPLACE FUNCTION bikesched_last_beat(node uuid) RETURNS SETOF bikesched_beats LANGUAGE sql STABLE AS $$
    SELECT * FROM bikesched_beats b WHERE b.node_id = node ORDER BY b.number DESC LIMIT 1
$$;

-- Adds a heartbeat, or the finding that the node is `dead`. The caller holds the node's advisory lock.
CREATE OR REPLACE FUNCTION bikesched_add_beat(node uuid, moment timestamptz, dead boolean)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    previous bigint := coalesce((SELECT b.number FROM bikesched_last_beat(node) b), 0);
BEGIN
    DELETE FROM bikesched_beats WHERE ctid = ANY (ARRAY(
        SELECT b.ctid FROM bikesched_beats b WHERE b.node_id = node AND b.number = previous FOR UPDATE SKIP LOCKED));
    INSERT INTO bikesched_beats VALUES (node, previous + 1, moment, pg_backend_pid(), dead);
    PERFORM bikesched_notify_lines(NULL) WHERE dead;  -- the places that it held are free
END $$;

-- The nodes that have not been found dead, each with the time of its last heartbeat and its `node_timeout`.
CREATE OR REPLACE FUNCTION bikesched_live_nodes()
RETURNS TABLE (id uuid, beat timestamptz, timeout double precision, backend integer) LANGUAGE sql STABLE AS $$
    SELECT n.id, coalesce(b.at, n.seen_at), bikesched_seconds(n.seen_at, n.expires_at), b.backend
    FROM bikesched_nodes n LEFT JOIN bikesched_last_beat(n.id) b ON true
    WHERE NOT coalesce(b.dead, n.dead)
$$;

-- Whether a node seems alive by the database's clock. That is enough for what is only shown.
CREATE OR REPLACE FUNCTION bikesched_is_beating(node uuid, seen_at timestamptz, expires_at timestamptz)
RETURNS boolean LANGUAGE plpgsql :settings AS $$
BEGIN
    RETURN coalesce((SELECT NOT b.dead AND b.at + (expires_at - seen_at) > clock_timestamp()
                     FROM bikesched_last_beat(node) b), expires_at > clock_timestamp());
END $$;

-- The last heartbeats of the other nodes, as a JSON array. Whether a node is still connected is found out only if it
-- seems overdue.
CREATE OR REPLACE FUNCTION bikesched_peers(node uuid) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_agg(json_build_object(
            'id', n.id, 'beat', date_part('epoch', n.beat), 'timeout', n.timeout, 'age', age,
            'connected', age < n.timeout OR n.backend IS NOT NULL AND EXISTS (SELECT FROM pg_stat_get_activity(n.backend))
        )), '[]')
        FROM bikesched_live_nodes() n, bikesched_seconds(n.beat, clock_timestamp()) age
        WHERE n.id IS DISTINCT FROM node);
END $$;

-- Records a heartbeat. Returns whether the node had been declared dead, the heartbeats of the others, and the time.
CREATE OR REPLACE FUNCTION bikesched_heartbeat(
    node uuid, node_name text, process integer, slot_count integer, queue_names text[], handler_names text[],
    timeout double precision, keep double precision, keep_failed double precision,
    running_count integer, started integer, succeeded integer, failed integer, queue_delay double precision,
    client_version integer,
    OUT was_dead boolean, OUT peers text, OUT clock double precision
) LANGUAGE plpgsql :settings AS $$
DECLARE
    moment timestamptz;
BEGIN
    PERFORM bikesched_lock('node ' || node);  -- only a node that is declaring this one dead can hold it
    moment := clock_timestamp();
    was_dead := NOT EXISTS (SELECT FROM bikesched_live_nodes() n WHERE n.id = node);
    PERFORM bikesched_add_beat(node, moment, false);
    IF EXISTS (SELECT FROM bikesched_nodes n WHERE n.id = node FOR UPDATE SKIP LOCKED)
       OR NOT EXISTS (SELECT FROM bikesched_nodes n WHERE n.id = node)
    THEN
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
    IF started + succeeded + failed > 0 THEN
        INSERT INTO bikesched_activity VALUES (moment, node, started, succeeded, failed, queue_delay);
    END IF;
    PERFORM bikesched_end_stalled_transactions();
    clock := date_part('epoch', statement_timestamp());
    peers := bikesched_peers(node);
END $$;

-- Declares those of the `silent` nodes dead whose last heartbeat is still the one given, and that are not sending one.
CREATE OR REPLACE FUNCTION bikesched_declare_dead(silent uuid[], beats double precision[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    locked uuid[] := ARRAY(SELECT id FROM unnest(silent) id WHERE bikesched_try_lock('node ' || id));
BEGIN
    -- A statement of its own, to see a heartbeat that came just before the lock was taken.
    PERFORM bikesched_add_beat(n.id, n.beat, true), bikesched_end_listener(n.id)
    FROM unnest(silent, beats) AS given (id, beat) JOIN bikesched_live_nodes() n ON n.id = given.id
    WHERE n.id = ANY (locked) AND date_part('epoch', n.beat) = given.beat;
END $$;

-- Takes back those of these jobs that run on dead nodes. Returns how many, and those that are still `locked`.
CREATE OR REPLACE FUNCTION bikesched_recover_jobs(ids uuid[], OUT recovered integer, OUT locked uuid[])
LANGUAGE plpgsql :settings AS $$
DECLARE
    orphans record;
BEGIN
    recovered := bikesched_store_parked_outcomes();
    SELECT array_agg(j.id) AS ids, array_agg(j.run) FILTER (WHERE NOT parked) AS runs,
           array_agg(j.id) FILTER (WHERE NOT parked) AS unfinished
    INTO orphans FROM bikesched_jobs_by_id(ids) j, bikesched_is_parked(j.id, j.run) parked
    WHERE j.node_id IS NOT NULL AND j.node_id NOT IN (SELECT n.id FROM bikesched_live_nodes() n);
    IF orphans.unfinished IS NOT NULL THEN
        recovered := recovered + bikesched_take_back(orphans.unfinished, orphans.runs);
    END IF;
    locked := ARRAY(SELECT j.id FROM bikesched_jobs_by_id(orphans.ids) j WHERE j.node_id IS NOT NULL);
    PERFORM bikesched_end_stale_transactions();
END $$;

-- Takes back the jobs of dead nodes, among them the `silent` ones, as bikesched_recover_jobs does.
-- Also returns the jobs that run on `node` itself, which may have lost the reply to a claim.
CREATE OR REPLACE FUNCTION bikesched_recover(
    node uuid, silent uuid[] DEFAULT '{}', beats double precision[] DEFAULT '{}',
    OUT recovered integer, OUT locked uuid[], OUT peers text,
    OUT own_ids uuid[], OUT own_runs integer[], OUT own_names text[], OUT reads bigint
) LANGUAGE plpgsql :settings AS $$
DECLARE
    orphans uuid[];
BEGIN
    PERFORM bikesched_declare_dead(silent, beats);
    reads := bikesched_index_reads('bikesched_jobs_shelves');
    SELECT array_agg(j.id) FILTER (WHERE j.node_id NOT IN (SELECT n.id FROM bikesched_live_nodes() n)),
           array_agg(j.id) FILTER (WHERE j.node_id = node), array_agg(j.run) FILTER (WHERE j.node_id = node),
           array_agg(j.name) FILTER (WHERE j.node_id = node)
    INTO orphans, own_ids, own_runs, own_names FROM bikesched_jobs j WHERE j.state = 'running';
    reads := bikesched_index_reads('bikesched_jobs_shelves') - reads;
    -- Operators can list the jobs that a node was running when it was found dead.
    UPDATE bikesched_nodes gone
    SET dead = true, interrupted = ARRAY(SELECT j.id FROM bikesched_jobs_by_id(orphans) j WHERE j.node_id = gone.id)
    WHERE gone.id IN (SELECT n.id FROM bikesched_nodes n, bikesched_last_beat(n.id) b WHERE b.dead AND NOT n.dead
                      FOR UPDATE OF n SKIP LOCKED);
    SELECT * INTO recovered, locked FROM bikesched_recover_jobs(orphans);
    peers := bikesched_peers(node);
END $$;

-- Releases the jobs that a stopping node still has, without counting an attempt or a crash.
CREATE OR REPLACE FUNCTION bikesched_release_jobs(node uuid) RETURNS void LANGUAGE plpgsql :settings AS $$
BEGIN
    PERFORM bikesched_finish(node, array_agg(DISTINCT j.name), '{}', '{}', '{}', jsonb_agg(jsonb_build_object(
        'id', j.id, 'run', j.run, 'kind', 'released', 'has_failure_handler', true))::text)
    FROM bikesched_jobs j WHERE j.state = 'running' AND j.node_id = node AND NOT bikesched_is_parked(j.id, j.run);
    PERFORM bikesched_store_parked_outcomes();
END $$;

-- Marks a node as stopped, and releases its jobs.
CREATE OR REPLACE FUNCTION bikesched_leave(node uuid) RETURNS void LANGUAGE plpgsql :settings AS $$
BEGIN
    PERFORM bikesched_record_threads(node, '{}', '{}', '{}');
    PERFORM bikesched_release_jobs(node);
    PERFORM bikesched_lock('node ' || node);
    PERFORM bikesched_add_beat(node, clock_timestamp(), true);
    UPDATE bikesched_nodes n SET dead = true, stopped = true, expires_at = clock_timestamp()
    WHERE n.id = (SELECT id FROM bikesched_nodes WHERE id = node FOR UPDATE SKIP LOCKED);  -- or else it shows as dead
END $$;

-- Adds handlers to a running node's row ahead of its next heartbeat, so that their jobs do not look unhandled.
CREATE OR REPLACE FUNCTION bikesched_add_handlers(node uuid, names text[]) RETURNS void LANGUAGE plpgsql :settings AS $$
BEGIN
    UPDATE bikesched_nodes n SET handlers = n.handlers || bikesched_without(names, n.handlers)
    WHERE n.id = (SELECT id FROM bikesched_nodes WHERE id = node FOR UPDATE SKIP LOCKED);
END $$;

-- The poll, which makes up for lost notifications. Returns each lane's cursor (one for its jobs, and one for its
-- turns), which of the `running` jobs were cancelled or deleted, whether the inbox has entries, the seconds until the
-- next timer, and how many dead index entries it walked over.
CREATE OR REPLACE FUNCTION bikesched_poll(
    running uuid[], OUT lanes text[], OUT cursors bytea[], OUT cancelled uuid[], OUT inbox boolean,
    OUT next_timer double precision, OUT reads bigint
) LANGUAGE plpgsql :settings AS $$
BEGIN
    reads := bikesched_index_reads('bikesched_jobs_claimable') + bikesched_index_reads('bikesched_turns_pkey');
    WITH RECURSIVE first_job (lane, sort_key) AS (
        SELECT E'\n' COLLATE "C", NULL::bytea  -- after the group lanes
        UNION ALL
        SELECT next.* FROM first_job CROSS JOIN LATERAL (
            SELECT j.lane, bikesched_sort_key(j.priority, j.run_at, j.id) FROM bikesched_jobs j
            WHERE j.lane > first_job.lane ORDER BY 1, 2 LIMIT 1) next
    )
    SELECT coalesce(array_agg(lane), '{}'), coalesce(array_agg(sort_key), '{}')
    INTO lanes, cursors FROM (
        SELECT * FROM first_job WHERE sort_key IS NOT NULL
        UNION ALL SELECT t.lane, bikesched_turn_cursor(t.priority) FROM bikesched_lanes_with_turns() t) found_lanes;
    reads := bikesched_index_reads('bikesched_jobs_claimable') + bikesched_index_reads('bikesched_turns_pkey')
             - reads - cardinality(lanes);
    cancelled := ARRAY(SELECT id FROM unnest(running) id
                       WHERE (SELECT j.ending IS NULL FROM bikesched_jobs j WHERE j.id = id.id) IS NOT TRUE);
    inbox := bikesched_next_inbox_entries(1) <> '{}';
    next_timer := bikesched_next_timer();
END $$;
