-- Nodes: staying alive, looking for work, and clearing up after the dead. Liveness goes by real time.

-- A client that falls silent between a statement's Parse and its Bind leaves a backend that counts as active. No
-- timeout of the server's ends that, so its transaction would keep its locks.
CREATE OR REPLACE FUNCTION bikesched_end_stalled_transactions() RETURNS void LANGUAGE plpgsql :settings AS $$
BEGIN
    PERFORM pg_terminate_backend(a.pid) FROM pg_stat_activity a
    WHERE a.datname = current_database() AND a.usename = current_user
      AND a.state = 'active' AND a.wait_event = 'ClientRead'
      AND bikesched_seconds(a.state_change, clock_timestamp())
          > substring(a.application_name FROM '^bikesched timeout ([0-9]+[.][0-9]+)$')::double precision;
END $$;

-- Returns whether the node had been given up for dead, and the seconds until the next other node would be.
CREATE OR REPLACE FUNCTION bikesched_heartbeat(
    node uuid, node_name text, process integer, slot_count integer, queue_names text[], handler_names text[],
    timeout double precision, keep double precision, keep_failed double precision,
    running_count integer, started integer, succeeded integer, failed integer, queue_delay double precision,
    client_version integer,
    OUT was_dead boolean, OUT next_death double precision
) LANGUAGE plpgsql :settings AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    was_dead := coalesce((SELECT n.dead FROM bikesched_nodes n WHERE n.id = node FOR UPDATE), true);
    INSERT INTO bikesched_nodes AS n (
        id, name, pid, slots, running, queues, handlers, started_at, seen_at, expires_at, retention, failed_retention,
        schema_version)
    VALUES (node, node_name, process, slot_count, running_count, queue_names, handler_names, moment, moment,
            bikesched_after(moment, timeout), keep, keep_failed, client_version)
    ON CONFLICT (id) DO UPDATE
    SET seen_at = excluded.seen_at, expires_at = greatest(excluded.expires_at, n.expires_at), dead = false,
        running = excluded.running,
        handlers = CASE WHEN n.handlers = handler_names THEN n.handlers ELSE handler_names END;
    IF started + succeeded + failed > 0 THEN
        INSERT INTO bikesched_activity VALUES (moment, node, started, succeeded, failed, queue_delay);
    END IF;
    PERFORM bikesched_end_stalled_transactions();
    next_death := bikesched_next_death();
END $$;

CREATE OR REPLACE FUNCTION bikesched_next_death() RETURNS double precision
RETURN bikesched_seconds(clock_timestamp(), (SELECT min(expires_at) FROM bikesched_nodes WHERE NOT dead));

-- Takes the jobs of dead nodes away from them. After two crashes a job is a repeat suspect, and three more fail it.
-- Also returns what runs on `node` itself, which may not know of a claim whose answer it lost.
CREATE OR REPLACE FUNCTION bikesched_recover(
    node uuid, OUT recovered integer, OUT next_in double precision,
    OUT own_ids uuid[], OUT own_runs integer[], OUT own_names text[]
) LANGUAGE plpgsql :settings AS $$
DECLARE
    found_running record;
    sorted record;
BEGIN
    UPDATE bikesched_nodes SET dead = true WHERE id IN (
        SELECT n.id FROM bikesched_nodes n WHERE NOT n.dead AND n.expires_at < clock_timestamp()
        FOR UPDATE SKIP LOCKED);
    SELECT array_agg(id) FILTER (WHERE orphan) AS ids, array_agg(run) FILTER (WHERE orphan) AS runs,
           array_agg(id) FILTER (WHERE node_id = node) AS own_ids,
           array_agg(run) FILTER (WHERE node_id = node) AS own_runs,
           array_agg(name) FILTER (WHERE node_id = node) AS own_names
    INTO found_running FROM (
        SELECT j.id, j.run, j.name, j.node_id,
               j.node_id NOT IN (SELECT n.id FROM bikesched_nodes n WHERE NOT n.dead) AS orphan
        FROM bikesched_jobs j WHERE j.state = 'running') running;
    own_ids := found_running.own_ids;
    own_runs := found_running.own_runs;
    own_names := found_running.own_names;
    recovered := 0;
    next_in := bikesched_next_death();
    IF found_running.ids IS NULL THEN
        RETURN;
    END IF;

    WITH orphan AS (
        SELECT job.* FROM unnest(found_running.ids, found_running.runs) AS seen (id, run) CROSS JOIN LATERAL (
            SELECT j.id, j.crashes >= 4 AS guilty, j.ending AS ending_before FROM bikesched_jobs j
            WHERE j.id = seen.id AND j.run = seen.run AND j.node_id IS NOT NULL FOR NO KEY UPDATE SKIP LOCKED) job
    ), charged AS (
        UPDATE bikesched_jobs j
        SET crashes = CASE WHEN o.guilty THEN 2 ELSE j.crashes + 1 END,  -- its unwinding is suspect too
            begun = j.begun + 1, start_by = NULL,
            ending = coalesce(j.ending, CASE WHEN o.guilty THEN 'failed' END),
            error = CASE WHEN NOT o.guilty THEN j.error ELSE jsonb_build_object('type', 'ProcessCrashed', 'message',
                'the job keeps killing its process: its node crashed three times while it was the only suspect there')
            END
        FROM orphan o WHERE j.id = ANY (ARRAY[o.id])
        RETURNING j.id, j.name, j.ending, o.guilty AND o.ending_before IS NOT NULL AS hopeless,
                  j.compensate AND EXISTS (
                      SELECT FROM bikesched_steps s WHERE s.job_id = j.id AND s.compensable) AS undoable
    )
    SELECT count(*) AS count, array_agg(DISTINCT name) AS names,
           array_agg(id) FILTER (WHERE ending IS NULL) AS queued,
           array_agg(id) FILTER (WHERE ending IS NOT NULL AND NOT hopeless) AS aborted,
           array_agg(id) FILTER (WHERE hopeless AND undoable) AS not_undone,
           array_agg(id) FILTER (WHERE hopeless AND NOT undoable) AS failed
    INTO sorted FROM charged;
    -- Only a node knows whether there is a failure handler, so each of them is given the chance.
    PERFORM bikesched_enqueue(sorted.queued), bikesched_abort(sorted.aborted, sorted.aborted),
            bikesched_end(sorted.not_undone, 'compensation_failed'), bikesched_end(sorted.failed, 'failed'),
            bikesched_tell_of_room(sorted.names);
    PERFORM bikesched_end_stale_transactions();
    recovered := sorted.count;
    IF recovered < cardinality(found_running.ids) THEN
        next_in := 0;
    END IF;
END $$;

-- A stopping node's last word. Whatever it still holds goes back, at no cost to the job.
CREATE OR REPLACE FUNCTION bikesched_leave(node uuid) RETURNS void LANGUAGE plpgsql :settings AS $$
BEGIN
    PERFORM bikesched_finish(node, array_agg(DISTINCT j.name), '{}', '{}', '{}', jsonb_agg(jsonb_build_object(
        'id', j.id, 'run', j.run, 'kind', 'released', 'has_failure_handler', true))::text)
    FROM bikesched_jobs j WHERE j.state = 'running' AND j.node_id = node;
    UPDATE bikesched_nodes n SET dead = true, stopped = true, expires_at = clock_timestamp() WHERE n.id = node;
END $$;

-- The poll: all that notifications would have said, in one transaction.
CREATE OR REPLACE FUNCTION bikesched_poll(
    running uuid[], OUT lanes text[], OUT cursors bytea[], OUT cancelled uuid[], OUT inbox boolean,
    OUT next_timer double precision
) LANGUAGE plpgsql :settings AS $$
BEGIN
    WITH RECURSIVE head (lane, place) AS (
        SELECT '' COLLATE "C", NULL::bytea
        UNION ALL
        SELECT next.* FROM head CROSS JOIN LATERAL (
            SELECT j.lane, bikesched_sort_key(j.priority, j.run_at, j.id) FROM bikesched_jobs j
            WHERE j.lane > head.lane ORDER BY 1, 2 LIMIT 1) next
    )
    SELECT coalesce(array_agg(lane), '{}'), coalesce(array_agg(place), '{}')
    INTO lanes, cursors FROM head WHERE lane <> '';
    cancelled := ARRAY(SELECT id FROM unnest(running) id
                       WHERE (SELECT j.ending IS NULL FROM bikesched_jobs j WHERE j.id = id.id) IS NOT TRUE);
    inbox := (SELECT min(i.id) FROM bikesched_inbox i) IS NOT NULL;
    next_timer := bikesched_next_timer();
END $$;
