-- Handing due jobs to a node.

CREATE OR REPLACE FUNCTION bikesched_limited_handlers() RETURNS SETOF bikesched_handlers LANGUAGE sql STABLE AS $$
    SELECT * FROM bikesched_handlers WHERE coalesce(concurrency, rate_count, group_rate_count) IS NOT NULL
$$;

-- How many more first starts a rate allows now, and when the oldest start leaves the window.
CREATE OR REPLACE FUNCTION bikesched_rate_room(
    subject bytea, allowed integer, per double precision, moment timestamptz, OUT room integer, OUT free_at timestamptz
) LANGUAGE sql STABLE AS $$
    SELECT allowed - coalesce(newest.total - oldest.total + oldest.count, 0), oldest.at + span
    -- A handler starts a little after its claim, so the window is a little longer than asked.
    FROM (SELECT (per + least(per / 20, 0.1)) * interval '1 second') AS widened (span)
    LEFT JOIN LATERAL (SELECT s.* FROM bikesched_starts s WHERE s.digest = subject AND s.at > moment - span
                       ORDER BY s.at, s.total LIMIT 1) oldest ON true
    LEFT JOIN LATERAL (SELECT s.* FROM bikesched_starts s WHERE s.digest = subject
                       ORDER BY s.at DESC, s.total DESC LIMIT 1) newest ON true
$$;

CREATE OR REPLACE FUNCTION bikesched_count_starts(node uuid, names text[], moment timestamptz) RETURNS void LANGUAGE plpgsql :settings AS $$
DECLARE
    groups bytea[];
BEGIN
    WITH started AS (
        SELECT rated.digest, rated.per, rated.of_group, count(*) AS count
        FROM bikesched_handlers h
        CROSS JOIN LATERAL (SELECT j.group_digest FROM bikesched_jobs j
                            WHERE j.state = 'running' AND j.name = h.name
                              AND j.node_id = node AND j.started_at = moment AND j.begun = 0 OFFSET 0) job
        CROSS JOIN LATERAL (VALUES (bikesched_digest(h.name, ''), h.rate_per, false),
                                   (job.group_digest, h.group_rate_per, true)) AS rated (digest, per, of_group)
        WHERE h.name = ANY (names) AND rated.digest IS NOT NULL AND rated.per IS NOT NULL
        GROUP BY 1, 2, 3
    ), counted AS (
        INSERT INTO bikesched_starts
        SELECT digest, moment, bikesched_after(moment, per + 1), count,
               count + coalesce((SELECT s.total FROM bikesched_starts s WHERE s.digest = started.digest
                                 ORDER BY s.at DESC, s.total DESC LIMIT 1), 0)
        FROM started
    )
    SELECT array_agg(digest) INTO groups FROM started WHERE of_group;
    -- Only now is it known when these groups have room again.
    PERFORM bikesched_post('group', groups);
END $$;

-- For each lane: how many jobs its name may start, how many lanes of its kind may, and for how many seconds it is
-- pointless to ask again. Running jobs are counted under the name's lock, so a crash can leak no counter.
CREATE OR REPLACE FUNCTION bikesched_allowance(
    lanes text[], cursors bytea[], INOUT name_rooms integer[], OUT kind_rooms integer[], OUT holds double precision[],
    OUT rated text[]
) LANGUAGE plpgsql AS $$
DECLARE
    names text[] := ARRAY(SELECT split_part(lane, E'\t', 1) FROM unnest(lanes) lane);
    rule bikesched_handlers;
    moment timestamptz;
    room integer;
    rate record;
    pause record;
    n integer;
BEGIN
    kind_rooms := array_fill(NULL::integer, ARRAY[cardinality(lanes)]);
    holds := kind_rooms;
    FOR rule IN SELECT * FROM bikesched_limited_handlers() h WHERE h.name = ANY (names) ORDER BY h.name LOOP
        PERFORM bikesched_lock('limit ' || rule.name);
        moment := bikesched_now();
        SELECT rule.concurrency - count(*) INTO room
        FROM bikesched_jobs j WHERE j.state = 'running' AND j.name = rule.name AND rule.concurrency IS NOT NULL;
        SELECT * INTO rate
        FROM bikesched_rate_room(bikesched_digest(rule.name, ''), rule.rate_count, rule.rate_per, moment);
        IF coalesce(rule.rate_count, rule.group_rate_count) IS NOT NULL THEN
            rated := rated || rule.name;
        END IF;
        FOREACH n IN ARRAY array_positions(names, rule.name) LOOP
            name_rooms[n] := least(name_rooms[n], room);
            IF lanes[n] LIKE E'%\tfirst' THEN
                kind_rooms[n] := rate.room;
            END IF;
            holds[n] := CASE WHEN kind_rooms[n] <= 0 THEN bikesched_seconds(moment, rate.free_at)
                             WHEN room <= 0 THEN 'Infinity' END;
        END LOOP;
        holds := bikesched_give_way(rule, coalesce(rate.room > 0, true), lanes, cursors, holds);
    END LOOP;
    FOR pause IN
        SELECT asked.n, 1 AS seconds FROM unnest(lanes, names) WITH ORDINALITY AS asked (lane, name, n)
        JOIN bikesched_regroupings r ON r.name = asked.name AND r.stricter AND asked.lane LIKE E'%\tfirst'
        UNION ALL
        SELECT asked.n, bikesched_seconds(bikesched_now(), q.until)
        FROM unnest(lanes) WITH ORDINALITY AS asked (lane, n)
        JOIN bikesched_paused_queues q ON q.queue = split_part(asked.lane, E'\t', 2) AND q.until > bikesched_now()
    LOOP
        holds[pause.n] := pause.seconds;
    END LOOP;
END $$;

-- A node remembers where each lane's first job is, its head, and sends the lanes whose cursors come first. So a claim
-- walks over no dead index entries, and lanes that the node does not work on cost nothing. The cutoff is the head of
-- the best lane that it did not send. The last row returned is no job, but each lane's new head and hold.
CREATE OR REPLACE FUNCTION bikesched_claim(
    node uuid, keep_history double precision, wanted integer, lanes text[], old_cursors bytea[], cutoff bytea,
    node_rooms integer[]  -- for each lane, what the node's own `slots` leave for that name
) RETURNS TABLE (
    id uuid, run integer, lane integer, payload text, attempt integer, max_attempts integer,
    run_timeout double precision, reference text, group_key text, metadata text, occurrence text,
    fate text,  -- of a job that is to be unwound
    created_at double precision, queue_delay double precision,
    cursors bytea[], holds double precision[]
) LANGUAGE plpgsql :settings AS $$
DECLARE
    name_rooms integer[] := node_rooms;
    kind_rooms integer[];
    lane_holds double precision[];
    rated text[];
    moment timestamptz;
    shares integer[];
    chosen tid[];
BEGIN
    IF wanted = 0 THEN
        RETURN NEXT;
        RETURN;
    END IF;
    PERFORM bikesched_lock_shared('claims');  -- so that a pause can wait for those that have not seen it
    IF EXISTS (SELECT FROM bikesched_limited_handlers()) OR EXISTS (SELECT FROM bikesched_paused_queues)
       OR EXISTS (SELECT FROM bikesched_regroupings)
    THEN
        SELECT * INTO name_rooms, kind_rooms, lane_holds, rated FROM bikesched_allowance(lanes, old_cursors, node_rooms);
    END IF;
    moment := bikesched_now();
    IF cardinality(lanes) = 1 THEN
        shares := ARRAY[CASE WHEN lane_holds[1] IS NOT NULL THEN 0 WHEN lanes[1] LIKE E'%\tsuspect' THEN 1
                             ELSE least(wanted, name_rooms[1], kind_rooms[1]) END];
    ELSE
        shares := bikesched_share_out(wanted, lanes, old_cursors, cutoff, name_rooms, kind_rooms, lane_holds);
    END IF;

    SELECT array_agg(job.ctid) INTO chosen
    FROM (SELECT unnest(lanes), unnest(old_cursors), unnest(shares)) AS asked (lane, head, share)
    CROSS JOIN LATERAL (
        SELECT j.ctid FROM bikesched_jobs j
        WHERE j.lane = asked.lane AND bikesched_sort_key(j.priority, j.run_at, j.id) BETWEEN asked.head AND cutoff
          AND (j.start_by IS NULL OR j.start_by > moment)
        ORDER BY bikesched_sort_key(j.priority, j.run_at, j.id) LIMIT asked.share FOR NO KEY UPDATE SKIP LOCKED
    ) job
    WHERE asked.share > 0;

    IF chosen IS NOT NULL THEN
        RETURN QUERY
        WITH claimed AS (
            UPDATE bikesched_jobs j
            SET state = 'running', node_id = node, run = j.run + 1, started_at = moment, lane = NULL, wake_at = NULL,
                history = coalesce(keep_history * interval '1 second', j.history)
            WHERE j.ctid = ANY (chosen)
            RETURNING j.id, j.run,
                      CASE WHEN cardinality(lanes) = 1 THEN 1 ELSE
                          array_position(lanes, bikesched_lane(j.name, j.queue, j.priority, j.begun, j.crashes))
                      END AS n,
                      j.payload, j.attempt, j.max_attempts, j.run_timeout, j.reference, j.group_key, j.metadata,
                      j.occurrence, j.priority, j.run_at, j.created_at, CASE WHEN j.ending IS NOT NULL THEN
                          json_build_object('ending', j.ending, 'error', j.error, 'compensate', j.compensate)
                      END AS fate
        )
        SELECT c.id, c.run, c.n, c.payload, c.attempt, c.max_attempts, c.run_timeout, c.reference COLLATE "default",
               c.group_key, c.metadata, c.occurrence::text, c.fate::text, date_part('epoch', c.created_at),
               date_part('epoch', moment - greatest(c.run_at, c.created_at)), NULL::bytea[], NULL::double precision[]
        FROM claimed c ORDER BY c.priority DESC, c.run_at, c.id;
        IF rated IS NOT NULL THEN
            PERFORM bikesched_count_starts(node, rated, moment);
        END IF;
    END IF;
    -- Found without locking, so that a job that somebody else holds and then lets go of is not passed over.
    cursors := ARRAY(
        SELECT (SELECT bikesched_sort_key(j.priority, j.run_at, j.id) FROM bikesched_jobs j
                WHERE j.lane = asked.lane AND bikesched_sort_key(j.priority, j.run_at, j.id) >= asked.head
                ORDER BY 1 LIMIT 1)
        FROM (SELECT unnest(lanes), unnest(old_cursors)) AS asked (lane, head));
    holds := coalesce(lane_holds, array_fill(NULL::double precision, ARRAY[cardinality(lanes)]));
    RETURN NEXT;
END $$;

-- How many of the best `wanted` jobs each lane has. Looking first means that no job is locked and then left.
CREATE OR REPLACE FUNCTION bikesched_share_out(
    wanted integer, lanes text[], cursors bytea[], cutoff bytea, name_rooms integer[], kind_rooms integer[],
    holds double precision[]
) RETURNS integer[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        WITH candidate AS (
            SELECT asked.*, job.place,
                   split_part(asked.lane, E'\t', 1) AS name, split_part(asked.lane, E'\t', 4) AS kind
            FROM unnest(lanes, cursors, name_rooms, kind_rooms, holds) WITH ORDINALITY
                AS asked (lane, head, name_room, kind_room, hold, n)
            CROSS JOIN LATERAL (
                SELECT bikesched_sort_key(j.priority, j.run_at, j.id) AS place FROM bikesched_jobs j
                WHERE j.lane = asked.lane AND bikesched_sort_key(j.priority, j.run_at, j.id) BETWEEN asked.head AND cutoff
                ORDER BY 1
                LIMIT CASE WHEN asked.lane LIKE E'%\tsuspect' THEN 1
                           ELSE least(wanted, asked.name_room, asked.kind_room) END
            ) job
            WHERE asked.hold IS NULL
        ), within_kind AS (
            SELECT * FROM (
                SELECT *, row_number() OVER (PARTITION BY name, kind ORDER BY place) AS rank FROM candidate) c
            WHERE kind_room IS NULL OR rank <= kind_room
        ), best AS (
            SELECT n FROM (SELECT *, row_number() OVER (PARTITION BY name ORDER BY place) AS turn FROM within_kind) c
            WHERE name_room IS NULL OR turn <= name_room
            ORDER BY place LIMIT wanted
        )
        SELECT count(*) - 1 FROM (SELECT n FROM best UNION ALL SELECT generate_series(1, cardinality(lanes))) counted
        GROUP BY n ORDER BY n);
END $$;
