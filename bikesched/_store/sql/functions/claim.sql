-- Claiming: handing due jobs to a node, within the limits on concurrency and rate.

-- Claims up to `wanted` jobs. A node keeps a cursor for each lane, the sort key of its first job, and sends the lanes
-- with the lowest cursors. So a claim skips dead index entries, and lanes that the node does not work on cost nothing.
-- `cutoff` is the lowest cursor among the lanes that it did not send.
-- Returns a row for each job, then a last row with only each lane's new cursor and hold.
CREATE OR REPLACE FUNCTION bikesched_claim(
    node uuid, keep_history double precision, wanted integer, lanes text[], old_cursors bytea[], cutoff bytea,
    node_limits integer[],  -- for each lane, what the node's own `slots` leave for that name
    largest integer DEFAULT NULL,  -- the size of the largest payload that the node has memory for, if there is a limit
    fair boolean DEFAULT false,  -- the lanes are of one name, whose groups take turns: see fair_claims.sql
    last_keys bytea[] DEFAULT NULL  -- for each lane, a sort key after which it need not look: see _node/dispatch/gaps.py
) RETURNS TABLE (
    id uuid, run integer, lane integer, payload text, attempt integer, max_attempts integer,
    run_timeout double precision, reference text, group_key text, metadata text, occurrence text,
    fate text,  -- for a job that is to be unwound: why, as JSON
    at_risk text, created_at double precision, queue_delay double precision, crashes integer, cohort integer, blame integer,
    restarts integer, key_generation integer, has_unique_key boolean, has_threads boolean,
    cursors bytea[], holds double precision[], has_turns boolean
) LANGUAGE plpgsql :settings AS $$
DECLARE
    name_limits integer[] := node_limits;
    kind_limits integer[];
    lane_holds double precision[];
    limited text[];
    rated text[];
    moment timestamptz;
    counts integer[];
    chosen tid[];
    bytes bigint;
    left_out uuid[];
    taken_turns bikesched_turns[];
BEGIN
    IF wanted = 0 THEN
        RETURN NEXT;
        RETURN;
    END IF;
    PERFORM bikesched_lock_shared('claims');  -- lets bikesched_pause_queue wait for claims in progress
    IF EXISTS (SELECT FROM bikesched_limited_handlers() h
               WHERE h.name = ANY (ARRAY(SELECT bikesched_lane_name(unnest(lanes)))))
       OR EXISTS (SELECT FROM bikesched_paused_queues) OR EXISTS (SELECT FROM bikesched_regroupings)
    THEN
        SELECT * INTO name_limits, kind_limits, lane_holds, limited, rated
        FROM bikesched_allowance(lanes, old_cursors, node_limits);
    END IF;
    moment := bikesched_now();
    IF fair THEN
        SELECT * INTO chosen, bytes, taken_turns FROM bikesched_take_turns(
            least(wanted, name_limits[1]), lanes, old_cursors, cutoff, kind_limits, lane_holds, largest);
        moment := bikesched_now();  -- it may have waited for another claim
    ELSE
        IF cardinality(lanes) = 1 THEN
            counts := ARRAY[CASE WHEN lane_holds[1] IS NOT NULL THEN 0
                                 WHEN bikesched_lane_kind(lanes[1]) = 'suspect' THEN 1
                                 ELSE least(wanted, name_limits[1], kind_limits[1]) END];
        ELSE
            counts := bikesched_claim_counts(
                wanted, lanes, old_cursors, last_keys, cutoff, name_limits, kind_limits, lane_holds);
        END IF;
        FOR try IN 1 .. 2 LOOP
            SELECT array_agg(job.ctid), sum(job.size) INTO chosen, bytes
            FROM (SELECT unnest(lanes), unnest(old_cursors), unnest(last_keys), unnest(counts))
                AS requested (lane, cursor, last, count)
            CROSS JOIN LATERAL (
                SELECT j.ctid, octet_length(j.payload) AS size FROM bikesched_jobs j
                WHERE j.lane = requested.lane
                  AND bikesched_sort_key(j.priority, j.run_at, j.id)
                      BETWEEN requested.cursor AND least(requested.last, cutoff)
                  AND (j.start_by IS NULL OR j.start_by > moment)
                  AND (largest IS NULL OR octet_length(j.payload) <= largest)
                ORDER BY bikesched_sort_key(j.priority, j.run_at, j.id)
                LIMIT requested.count FOR NO KEY UPDATE SKIP LOCKED
            ) job
            WHERE requested.count > 0;
            EXIT WHEN last_keys IS NULL OR try = 2;
            counts := bikesched_counts_past_gaps(lanes, last_keys, counts, chosen);
            EXIT WHEN counts IS NULL;
        END LOOP;
    END IF;

    IF bytes > bikesched_batch_bytes() THEN
        SELECT bikesched_overflow(array_agg(c.id), array_agg(c.size)) INTO left_out FROM (
            SELECT j.id, octet_length(j.payload)::bigint AS size FROM bikesched_jobs j WHERE j.ctid = ANY (chosen)
            ORDER BY j.priority DESC, j.run_at, j.id) c;
        chosen := ARRAY(SELECT j.ctid FROM bikesched_jobs j WHERE j.ctid = ANY (chosen) AND j.id <> ALL (left_out));
    END IF;
    IF chosen IS NOT NULL THEN
        RETURN QUERY
        WITH claimed AS (
            UPDATE bikesched_jobs j
            SET state = 'running', node_id = node, run = j.run + 1, started_at = moment, lane = NULL, wake_at = NULL,
                history = coalesce(keep_history * interval '1 second', j.history),
                -- Cleared where no bookmark looks for the job, which saves an index entry.
                changed_in = CASE WHEN j.name = ANY (limited) THEN pg_current_xact_id()
                                  WHEN num_nonnulls(j.group_digest, j.unique_digest, j.parent_id) > 0
                                  THEN j.changed_in END
            WHERE j.ctid = ANY (chosen)
            RETURNING j.id, j.run,
                      CASE WHEN cardinality(lanes) = 1 THEN 1 ELSE
                          array_position(lanes, bikesched_next_lane(
                              j.name, j.queue, j.priority, j.begun, j.crashes, j.new_attempt))
                      END AS n,
                      j.payload, j.attempt, j.max_attempts, j.run_timeout, j.reference, j.group_key, j.metadata,
                      j.occurrence, j.priority, j.run_at, j.created_at, j.crashes, j.cohort, j.blame, j.restarts,
                      j.key_generation, j.unique_digest IS NOT NULL AS has_unique_key,
                      CASE WHEN j.ending IS NOT NULL THEN
                          json_build_object('ending', j.ending, 'error', j.error, 'compensate', j.compensate)
                      END AS fate,
                      CASE WHEN j.changes_accepted IS NOT TRUE THEN j.at_risk END AS at_risk
        )
        SELECT c.id, c.run, c.n, c.payload, c.attempt, c.max_attempts, c.run_timeout, c.reference COLLATE "default",
               c.group_key, c.metadata, c.occurrence::text, c.fate::text, c.at_risk, date_part('epoch', c.created_at),
               date_part('epoch', moment - greatest(c.run_at, c.created_at)), c.crashes, c.cohort, c.blame,
               c.restarts, c.key_generation, c.has_unique_key,
               CASE WHEN c.run > 1 THEN (SELECT true FROM bikesched_abandoned_threads t WHERE t.job_id = c.id LIMIT 1) END,
               NULL::bytea[], NULL::double precision[], NULL::boolean
        FROM claimed c ORDER BY c.priority DESC, c.run_at, c.id;
        IF rated IS NOT NULL THEN
            PERFORM bikesched_record_starts(rated);
        END IF;
    END IF;
    -- Read the new cursors without SKIP LOCKED, so that they do not pass a job that another transaction has locked and
    -- may yet release.
    cursors := ARRAY(
        SELECT (SELECT bikesched_sort_key(j.priority, j.run_at, j.id) FROM bikesched_jobs j
                WHERE j.lane = requested.lane AND bikesched_sort_key(j.priority, j.run_at, j.id)
                      BETWEEN requested.cursor AND coalesce(requested.last, E'\\xffffffffff')
                ORDER BY 1 LIMIT 1)
        FROM (SELECT unnest(lanes), unnest(old_cursors), unnest(last_keys)) AS requested (lane, cursor, last));
    holds := coalesce(lane_holds, array_fill(NULL::double precision, ARRAY[cardinality(lanes)]));
    IF fair THEN
        SELECT * INTO cursors, holds, has_turns FROM bikesched_end_turns(taken_turns, lanes, cursors, holds);
    END IF;
    RETURN NEXT;
END $$;

-- How many of the first `wanted` jobs are in each lane. Counting before locking means that the claim locks only jobs
-- that it takes.
CREATE OR REPLACE FUNCTION bikesched_claim_counts(
    wanted integer, lanes text[], cursors bytea[], last_keys bytea[], cutoff bytea, name_limits integer[],
    kind_limits integer[], holds double precision[]
) RETURNS integer[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        WITH candidate AS (
            SELECT requested.*, job.sort_key,
                   bikesched_lane_name(requested.lane) AS name, bikesched_lane_kind(requested.lane) AS kind
            FROM unnest(lanes, cursors, last_keys, name_limits, kind_limits, holds) WITH ORDINALITY
                AS requested (lane, cursor, last, name_limit, kind_limit, hold, n)
            CROSS JOIN LATERAL (
                SELECT bikesched_sort_key(j.priority, j.run_at, j.id) AS sort_key FROM bikesched_jobs j
                WHERE j.lane = requested.lane
                  AND bikesched_sort_key(j.priority, j.run_at, j.id) BETWEEN requested.cursor AND least(requested.last, cutoff)
                ORDER BY 1
                LIMIT CASE WHEN bikesched_lane_kind(requested.lane) = 'suspect' THEN 1
                           ELSE least(wanted, requested.name_limit, requested.kind_limit) END
            ) job
            WHERE requested.hold IS NULL
        ), within_kind AS (
            SELECT * FROM (
                SELECT *, row_number() OVER (PARTITION BY name, kind ORDER BY sort_key) AS rank FROM candidate) c
            WHERE kind_limit IS NULL OR rank <= kind_limit
        ), best AS (
            SELECT n FROM (
                SELECT *, row_number() OVER (PARTITION BY name ORDER BY sort_key) AS name_rank FROM within_kind) c
            WHERE name_limit IS NULL OR name_rank <= name_limit
            ORDER BY sort_key LIMIT wanted
        )
        SELECT count(*) - 1 FROM (SELECT n FROM best UNION ALL SELECT generate_series(1, cardinality(lanes))) counted
        GROUP BY n ORDER BY n);
END $$;

-- A lane with a gap is named twice: for the jobs before it, and for those behind it. If some of the former were locked,
-- this returns new counts, which give their share to the latter. Otherwise NULL.
CREATE OR REPLACE FUNCTION bikesched_counts_past_gaps(lanes text[], last_keys bytea[], counts integer[], chosen tid[])
RETURNS integer[] LANGUAGE plpgsql AS $$
BEGIN
    IF cardinality(chosen) = (SELECT sum(count) FROM unnest(counts) count) THEN
        RETURN NULL;
    END IF;
    RETURN (
        WITH part AS (
            SELECT requested.*, CASE WHEN requested.last IS NOT NULL AND requested.count > 0 THEN requested.count - (
                SELECT count(*) FROM (
                    SELECT j.lane, j.priority, j.run_at, j.id FROM bikesched_jobs j WHERE j.ctid = ANY (chosen) OFFSET 0) j
                WHERE j.lane = requested.lane AND bikesched_sort_key(j.priority, j.run_at, j.id) <= requested.last
            ) ELSE 0 END AS unused
            FROM unnest(lanes, last_keys, counts) WITH ORDINALITY AS requested (lane, last, count, n)
        )
        SELECT array_agg(count + CASE WHEN last IS NULL THEN passed_on ELSE -unused END ORDER BY n)
        FROM (SELECT *, sum(unused) OVER (PARTITION BY lane) AS passed_on FROM part) part
        HAVING sum(unused) > 0);
END $$;
