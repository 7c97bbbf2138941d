-- Writing streams. Positions are given out under the lock of the stream's row, so they become visible in order.
--
-- An attempt that has emitted is `open`. It ends with a verdict, which is stored together with its step's record, or
-- else with its run. So a crash, a cancel or a lost lease has nothing to do here, and jobs without streams pay
-- nothing: the next write or read of the stream finds that the run is over, and retracts the attempt's items.

-- The open attempts of a stream that have ended. What a handler emits itself stays if its run succeeded.
CREATE OR REPLACE FUNCTION bikesched_ended_attempts(head bikesched_streams)
RETURNS TABLE (step text, run integer, attempt integer, after bigint, verdict text) LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT o.key, a.run, a.attempt, (o.value->2)::bigint, coalesce(given.verdict, 'void')
    FROM jsonb_each(head.open) o
    CROSS JOIN LATERAL (SELECT (o.value->0)::integer, (o.value->1)::integer) AS a (run, attempt)
    LEFT JOIN LATERAL (
        SELECT v.verdict FROM bikesched_stream_verdicts v
        WHERE v.job_id = head.job_id AND v.stream = head.name AND v.run = a.run AND v.attempt = a.attempt OFFSET 0
    ) given ON true
    WHERE given.verdict IS NOT NULL OR (
        SELECT j.run = a.run AND (j.node_id IS NOT NULL OR o.key = 'bikesched:handler' AND j.state = 'succeeded')
        FROM bikesched_jobs j WHERE j.id = head.job_id) IS NOT TRUE;
END $$;

-- The position after which a new stream of the job starts. It is past those of the streams that restarts have deleted,
-- so that no cursor is given out twice if a name is used again.
CREATE OR REPLACE FUNCTION bikesched_stream_start(job uuid) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT s.last FROM bikesched_streams s WHERE s.job_id = job AND s.name = ''), 0);
END $$;

-- The next three functions take the locked row of a stream, and return it changed, for bikesched_save_stream.

-- Deletes a step's items after that position, and appends a retraction for the readers who have seen them.
CREATE OR REPLACE FUNCTION bikesched_retract(head bikesched_streams, step_name text, after bigint)
RETURNS bikesched_streams LANGUAGE plpgsql AS $$
DECLARE
    first bigint;
    total bigint;
BEGIN
    WITH removed AS (
        DELETE FROM bikesched_stream_items i
        WHERE i.job_id = head.job_id AND i.stream = head.name AND i.position > after AND i.step = step_name
          AND i.retracts IS NULL
        RETURNING i.position, i.count
    )
    SELECT min(r.position - r.count), sum(r.count) INTO first, total FROM removed r;
    IF first IS NOT NULL THEN
        head.last := head.last + 1;
        head.count := head.count - total;
        INSERT INTO bikesched_stream_items (job_id, stream, position, at, step, count, retracts)
        VALUES (head.job_id, head.name, head.last, bikesched_now(), step_name, 0, first);
    END IF;
    head.open := head.open - step_name;
    head.interrupted := head.interrupted - step_name;
    RETURN head;
END $$;

-- Closes the attempts that have ended, and retracts the items of those that do not count.
CREATE OR REPLACE FUNCTION bikesched_close_attempts(head bikesched_streams)
RETURNS bikesched_streams LANGUAGE plpgsql AS $$
DECLARE
    ended record;
BEGIN
    IF head.open <> '{}' THEN
        FOR ended IN SELECT * FROM bikesched_ended_attempts(head) a ORDER BY a.after LOOP
            IF ended.verdict = 'void' THEN
                head := bikesched_retract(head, ended.step, ended.after);
            ELSIF ended.verdict = 'interrupted' THEN
                head.interrupted := head.interrupted || jsonb_build_object(ended.step, ended.after);
            END IF;
            head.open := head.open - ended.step;
            DELETE FROM bikesched_stream_verdicts v
            WHERE v.job_id = head.job_id AND v.stream = head.name AND v.run = ended.run AND v.attempt = ended.attempt;
        END LOOP;
    END IF;
    RETURN head;
END $$;

-- Appends a chunk. With `keep`, it deletes the chunks that hold none of the last items.
CREATE OR REPLACE FUNCTION bikesched_append_chunk(
    head bikesched_streams, step_name text, keep integer, item_count integer, texts text
) RETURNS bikesched_streams LANGUAGE plpgsql AS $$
BEGIN
    IF keep IS NOT NULL THEN
        -- The lower bound keeps this from walking the dead index entries of the chunks that went earlier.
        DELETE FROM bikesched_stream_items i WHERE i.job_id = head.job_id AND i.stream = head.name
          AND i.position BETWEEN coalesce(head.last - head.keep, 0) AND head.last + item_count - keep;
    END IF;
    head.last := head.last + item_count;
    head.count := least(head.count + item_count, keep);
    head.keep := keep;
    INSERT INTO bikesched_stream_items (job_id, stream, position, at, step, count, items)
    VALUES (head.job_id, head.name, head.last, bikesched_now(), step_name, item_count, texts);
    RETURN head;
END $$;

CREATE OR REPLACE FUNCTION bikesched_save_stream(head bikesched_streams) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE bikesched_streams s
    SET (last, count, expired, restarted_at, run, serial, keep, open, interrupted) =
        (head.last, head.count, head.expired, head.restarted_at, head.run, head.serial, head.keep, head.open, head.interrupted)
    WHERE s.job_id = head.job_id AND s.name = head.name;
END $$;

-- Closes a stream's ended attempts, unless it is locked. Returns whether it was free.
CREATE OR REPLACE FUNCTION bikesched_try_close_attempts(job uuid, stream text) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    head bikesched_streams;
BEGIN
    SELECT * INTO head FROM bikesched_streams s WHERE s.job_id = job AND s.name = stream FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    PERFORM bikesched_save_stream(bikesched_close_attempts(head));
    RETURN true;
END $$;

-- Tells readers that these jobs' streams have changed. Only a job that somebody watches is worth a notification.
CREATE OR REPLACE FUNCTION bikesched_notify_readers(ids uuid[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM bikesched_notify_watchers(concat_ws(E'\n', 'emitted', string_agg(id::text, E'\n')))
    FROM (SELECT j.id, row_number() OVER () / 200 AS page FROM bikesched_jobs j WHERE j.id = ANY (ids) AND j.watched) j
    GROUP BY page;
END $$;

-- Stores what running attempts have emitted. Returns the jobs that it `skipped` because of a lock, whose chunks the node
-- sends again, and the places in the arrays, from 1, of the chunks whose runs have `lost` their jobs.
-- A job's row is locked only for a stream's first chunk, since a busy stream would keep it from being cancelled.
CREATE OR REPLACE FUNCTION bikesched_emit(
    node uuid, job_ids uuid[], runs integer[], serials bigint[], streams text[], keeps integer[], steps text[],
    attempts integer[], counts integer[], chunks text[], OUT skipped uuid[], OUT lost integer[]
) LANGUAGE plpgsql :settings AS $$
DECLARE
    given record;
    head bikesched_streams;
    continues boolean;
    replaced bigint;
BEGIN
    skipped := '{}';
    lost := '{}';
    FOR given IN
        SELECT * FROM unnest(job_ids, runs, serials, streams, keeps, steps, attempts, counts, chunks) WITH ORDINALITY
            AS g (job_id, run, serial, stream, keep, step, attempt, count, items, n)
    LOOP
        CONTINUE WHEN given.job_id = ANY (skipped);  -- its chunks must stay in order
        SELECT * INTO head FROM bikesched_streams s WHERE s.job_id = given.job_id AND s.name = given.stream
        FOR UPDATE SKIP LOCKED;
        -- The fence is checked under the stream's lock, so the next holder of that lock sees what this run has stored.
        IF (SELECT j.node_id = node AND j.run = given.run FROM bikesched_jobs j WHERE j.id = given.job_id) IS NOT TRUE THEN
            lost := lost || given.n::integer;
            CONTINUE;
        END IF;
        IF head.job_id IS NULL THEN
            INSERT INTO bikesched_streams (job_id, name, last, expired)
            SELECT j.id, given.stream, start, start FROM bikesched_jobs j, bikesched_stream_start(j.id) start
            WHERE j.id = given.job_id
              AND (SELECT true FROM bikesched_streams s WHERE s.job_id = given.job_id AND s.name = given.stream) IS NULL
            FOR NO KEY UPDATE OF j SKIP LOCKED
            ON CONFLICT DO NOTHING RETURNING * INTO head;
        END IF;
        IF head.job_id IS NULL THEN
            skipped := skipped || given.job_id;
            CONTINUE;
        END IF;
        CONTINUE WHEN (given.run, given.serial) <= (head.run, head.serial);
        head.run := given.run;
        head.serial := given.serial;

        continues := ((head.open->given.step->0)::integer, (head.open->given.step->1)::integer)
                     IS NOT DISTINCT FROM (given.run, given.attempt);
        IF NOT continues OR head.open - given.step <> '{}' THEN
            head := bikesched_close_attempts(head);
        END IF;
        IF NOT continues AND given.keep IS NULL THEN
            -- A fallback follows its function with no record in between, and an interrupted step may be run again.
            replaced := coalesce(head.open->given.step->2, head.interrupted->given.step)::bigint;
            IF replaced IS NOT NULL THEN
                head := bikesched_retract(head, given.step, replaced);
            END IF;
            head.open := head.open || jsonb_build_object(given.step, ARRAY[given.run, given.attempt, head.last]);
        END IF;
        PERFORM bikesched_save_stream(bikesched_append_chunk(head, given.step, given.keep, given.count, given.items));
    END LOOP;
    PERFORM bikesched_notify_readers(job_ids);
END $$;

-- Stores the items of `job.emit`. Their steps were recorded in this transaction, so their jobs are locked.
-- After a lock timeout the node splits its batch, and sends the locked stream's item again later.
CREATE OR REPLACE FUNCTION bikesched_emit_once(
    job_ids uuid[], streams text[], keeps integer[], steps text[], chunks text[]
) RETURNS void LANGUAGE plpgsql :settings SET lock_timeout = '20ms' AS $$
DECLARE
    given record;
    head bikesched_streams;
BEGIN
    FOR given IN SELECT * FROM unnest(job_ids, streams, keeps, steps, chunks) AS g (job_id, stream, keep, step, items) LOOP
        INSERT INTO bikesched_streams (job_id, name, last, expired)
        SELECT given.job_id, given.stream, start, start FROM bikesched_stream_start(given.job_id) start
        ON CONFLICT DO NOTHING;
        SELECT * INTO head FROM bikesched_streams s WHERE s.job_id = given.job_id AND s.name = given.stream FOR UPDATE;
        PERFORM bikesched_save_stream(
            bikesched_append_chunk(bikesched_close_attempts(head), given.step, given.keep, 1, given.items));
    END LOOP;
    PERFORM bikesched_notify_readers(job_ids);
END $$;

-- Stores verdicts on attempts whose steps were recorded in this transaction. Without `apply` it only inserts, because a
-- transaction step's snapshot may be older than the stream's row.
CREATE OR REPLACE FUNCTION bikesched_judge_attempts(
    job_ids uuid[], streams text[], runs integer[], attempts integer[], verdicts text[], apply boolean
) RETURNS void LANGUAGE plpgsql :settings AS $$
BEGIN
    INSERT INTO bikesched_stream_verdicts (job_id, stream, run, attempt, verdict)
    SELECT * FROM unnest(job_ids, streams, runs, attempts, verdicts) ON CONFLICT DO NOTHING;
    IF apply THEN
        PERFORM bikesched_try_close_attempts(g.job_id, g.stream) FROM unnest(job_ids, streams) AS g (job_id, stream);
        IF 'void' = ANY (verdicts) THEN
            PERFORM bikesched_notify_readers(job_ids);
        END IF;
    END IF;
END $$;

-- Retracts the items of the steps that a retry by hand runs again. Steps from before a restart only share their names.
CREATE OR REPLACE FUNCTION bikesched_retract_redone(ids uuid[], plan bikesched_retry_change[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    head bikesched_streams;
    redone record;
BEGIN
    FOR head IN SELECT * FROM bikesched_streams s WHERE s.job_id = ANY (ids) AND s.keep IS NULL FOR UPDATE LOOP
        head := bikesched_close_attempts(head);
        FOR redone IN
            SELECT i.step, min(i.position - i.count) AS after FROM bikesched_stream_items i
            WHERE i.job_id = head.job_id AND i.stream = head.name AND i.position > head.restarted_at AND i.count > 0
              AND i.step IN (SELECT p.step FROM unnest(plan) p WHERE p.job_id = head.job_id AND p.action = 'rerun')
            GROUP BY i.step ORDER BY after
        LOOP
            head := bikesched_retract(head, redone.step, redone.after);
        END LOOP;
        PERFORM bikesched_save_stream(head);
    END LOOP;
END $$;

-- For a locked job that restarts: what it has emitted is final, and goes if it is from before `cutoff`. A stream with
-- `keep` is the job's state and is bounded anyway, so it stays whatever its age. The row of an emptied stream tells
-- whether a reader has missed anything. Only 20 of those stay, or a job that names a stream after each turn would gather
-- them for ever.
CREATE OR REPLACE FUNCTION bikesched_restart_streams(job uuid, cutoff timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    head bikesched_streams;
    before bikesched_streams;
    last_old bigint;
BEGIN
    FOR head IN SELECT * FROM bikesched_streams s WHERE s.job_id = job AND s.expired < s.last FOR UPDATE LOOP
        before := head;
        IF (head.open->'bikesched:handler'->0)::integer = (SELECT j.run FROM bikesched_jobs j WHERE j.id = job) THEN
            head.open := head.open - 'bikesched:handler';
        END IF;
        head := bikesched_close_attempts(head);
        head.restarted_at := head.last;
        head.interrupted := '{}';
        IF cutoff IS NOT NULL AND head.keep IS NULL THEN
            last_old := coalesce((
                SELECT i.position - greatest(i.count, 1) FROM bikesched_stream_items i
                WHERE i.job_id = job AND i.stream = head.name AND i.position > head.expired AND i.at > cutoff
                ORDER BY i.position LIMIT 1), head.last);
            WITH removed AS (
                DELETE FROM bikesched_stream_items i
                WHERE i.job_id = job AND i.stream = head.name AND i.position BETWEEN head.expired + 1 AND last_old
                RETURNING i.position, i.count
            )
            -- Retracted items leave a gap before the first entry that stays. A cursor in that gap has missed nothing.
            SELECT head.count - coalesce(sum(r.count), 0), coalesce(max(r.position), head.expired)
            INTO head.count, head.expired FROM removed r;
        END IF;
        IF head IS DISTINCT FROM before THEN
            PERFORM bikesched_save_stream(head);
        END IF;
    END LOOP;
    WITH removed AS (
        DELETE FROM bikesched_streams s WHERE s.job_id = job AND s.name = ANY (ARRAY(
            SELECT s.name FROM bikesched_streams s WHERE s.job_id = job AND s.name <> '' AND s.expired = s.last
            ORDER BY s.last DESC OFFSET 20))
        RETURNING s.last
    )
    INSERT INTO bikesched_streams AS s (job_id, name, last, expired)
    SELECT job, '', max(r.last), max(r.last) FROM removed r HAVING count(*) > 0
    ON CONFLICT (job_id, name) DO UPDATE SET last = greatest(s.last, excluded.last), expired = greatest(s.last, excluded.last);
    -- A verdict is left over if a fallback had replaced its attempt's items already.
    DELETE FROM bikesched_stream_verdicts v WHERE v.job_id = job;
END $$;

-- The streams' rows go first, so that the later statements see the chunks of a write that held one's lock.
CREATE OR REPLACE FUNCTION bikesched_delete_streams(ids uuid[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM bikesched_streams s WHERE s.job_id = ANY (ids);
    IF FOUND THEN
        DELETE FROM bikesched_stream_items i WHERE i.job_id = ANY (ids);
        DELETE FROM bikesched_stream_verdicts v WHERE v.job_id = ANY (ids);
    END IF;
END $$;
