-- Reading streams. See streams.sql.

-- For each job, stream and position, returns a row that describes the stream, and then the next chunks and retractions,
-- up to about 64 kB. `n` is the place in the argument arrays, from 1; once the answer is large, the rest get no row.
-- `through` is the stream's last position, and `ended` is NULL if there is no such job. It also asks for notifications
-- about these jobs, and `watched` says whether that was done before this call. `blocked` means that a lock kept it from
-- retracting items, and so from reading. `more` marks the last row of an answer that stops short of `through`.
-- Restarts have deleted all up to `expired`. If one deletes more during the read, a further row says `blocked`.
CREATE OR REPLACE FUNCTION bikesched_read_streams(job_ids uuid[], streams text[], afters bigint[]) RETURNS TABLE (
    n integer, ended boolean, blocked boolean, watched boolean, through bigint, keep integer, expired bigint,
    last bigint, step text, retracts bigint, items text, more boolean
) LANGUAGE plpgsql :settings AS $$
DECLARE
    given record;
    job record;
    head bikesched_streams;
    size bigint;
    total bigint := 0;
BEGIN
    FOR given IN SELECT * FROM unnest(job_ids, streams, afters) WITH ORDINALITY AS g (job_id, stream, after, n) LOOP
        EXIT WHEN total > bikesched_batch_bytes();
        n := given.n;
        last := NULL;
        items := NULL;
        more := false;
        -- Read the job before the stream, so that a job that has ended has no further items.
        SELECT j.ended_at IS NOT NULL AS ended, j.watched INTO job FROM bikesched_jobs j WHERE j.id = given.job_id;
        ended := job.ended;
        watched := job.watched IS TRUE;
        blocked := false;
        expired := 0;
        IF NOT ended AND NOT watched THEN
            UPDATE bikesched_jobs j SET watched = true WHERE j.ctid = (
                SELECT j.ctid FROM bikesched_jobs j WHERE j.id = given.job_id FOR NO KEY UPDATE SKIP LOCKED);
        END IF;
        -- A stream that does not exist stands where it would start: see bikesched_stream_start.
        SELECT * INTO head FROM bikesched_streams s WHERE s.job_id = given.job_id AND s.name IN (given.stream, '')
        ORDER BY s.name DESC LIMIT 1;
        through := coalesce(head.last, 0);
        IF head.open <> '{}' THEN
            IF EXISTS (SELECT FROM bikesched_ended_attempts(head) a WHERE a.verdict = 'void') THEN
                IF NOT bikesched_try_close_attempts(head.job_id, head.name) THEN
                    blocked := true;
                    RETURN NEXT;
                    CONTINUE;
                END IF;
                SELECT * INTO head FROM bikesched_streams s WHERE s.job_id = given.job_id AND s.name = given.stream;
                through := head.last;
            END IF;
        END IF;
        keep := head.keep;
        expired := CASE WHEN head.keep IS NULL THEN coalesce(head.expired, 0) ELSE 0 END;
        RETURN NEXT;
        CONTINUE WHEN through <= given.after OR head.name = '';
        size := 0;
        FOR last, step, retracts, items IN
            SELECT i.position, i.step, i.retracts, i.items FROM bikesched_stream_items i
            WHERE i.job_id = given.job_id AND i.stream = given.stream
              AND i.position BETWEEN greatest(given.after, head.expired, through - head.keep) + 1 AND through
            ORDER BY i.position
        LOOP
            size := size + coalesce(octet_length(items), 0) + 200;
            more := size > 64 * 1024 AND last < through;
            RETURN NEXT;
            EXIT WHEN more;
        END LOOP;
        total := total + size;
        IF head.expired IS DISTINCT FROM (
            SELECT s.expired FROM bikesched_streams s WHERE s.job_id = given.job_id AND s.name = given.stream)
        THEN
            blocked := true;
            last := NULL;
            RETURN NEXT;
        END IF;
    END LOOP;
END $$;

-- A stream's last chunks, newest first, without those that have yet to be retracted. It stops once it has `wanted` items
-- or 256 kB. A row of NULLs comes first, unless there is no such job.
CREATE OR REPLACE FUNCTION bikesched_last_chunks(job uuid, stream_name text, wanted integer)
RETURNS TABLE (last bigint, step text, items text) LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    head bikesched_streams := (SELECT s FROM bikesched_streams s WHERE s.job_id = job AND s.name = stream_name);
    void jsonb := (SELECT jsonb_object_agg(a.step, a.after) FROM bikesched_ended_attempts(head) a WHERE a.verdict = 'void');
    item_count integer;
    size bigint := 0;
BEGIN
    RETURN QUERY SELECT last, step, items FROM bikesched_jobs j WHERE j.id = job;
    FOR last, step, items, item_count IN
        SELECT i.position, i.step, i.items, i.count FROM bikesched_stream_items i
        WHERE i.job_id = job AND i.stream = stream_name AND i.count > 0
          AND i.position > greatest(head.expired, head.last - head.keep)
          AND (i.position > (void->i.step)::bigint) IS NOT TRUE
        ORDER BY i.position DESC
    LOOP
        RETURN NEXT;
        wanted := wanted - item_count;
        size := size + octet_length(items);
        EXIT WHEN wanted <= 0 OR size > 256 * 1024;
    END LOOP;
END $$;

-- A job's first streams. The count leaves out the items that have yet to be retracted. A row of NULLs comes first, unless
-- there is no such job.
CREATE OR REPLACE FUNCTION bikesched_list_streams(job uuid)
RETURNS TABLE (name text, keep integer, last bigint, count bigint) LANGUAGE plpgsql STABLE :settings AS $$
BEGIN
    RETURN QUERY SELECT name, keep, last, count FROM (SELECT FROM bikesched_jobs j WHERE j.id = job) found;
    RETURN QUERY
    SELECT s.name COLLATE "default", s.keep, s.last, s.count - (
        SELECT coalesce(sum(void.count), 0)::bigint FROM bikesched_ended_attempts(s) a CROSS JOIN LATERAL (
            SELECT i.count FROM bikesched_stream_items i
            WHERE i.job_id = job AND i.stream = s.name AND i.position > a.after AND i.step = a.step OFFSET 0) void
        WHERE a.verdict = 'void')
    FROM bikesched_streams s WHERE s.job_id = job AND s.expired < s.last ORDER BY s.name LIMIT 100;
END $$;
