-- Finding and counting jobs for operators. The cost depends on the size of the answer, not of the table.
-- A bucket is the jobs of one state, name and queue, which are adjacent in the index bikesched_jobs_shelves.

-- Up to `wanted` matching jobs by creation time and id, starting after the cursor (`past_time`, `past_id`). Also
-- returns the next cursor, or NULL at the end. It returns early once it has skipped many jobs that do not match.
--
-- The index does not include the id, and thousands of jobs may share a creation time. So each round reads all buckets
-- up to a common time, `edge`, and sorts only those rows. `edge` is the nearest time by which some bucket has `depth`
-- jobs.
CREATE OR REPLACE FUNCTION bikesched_find(
    filter text, newest_first boolean, wanted integer, INOUT past_time timestamptz, INOUT past_id uuid, OUT ids uuid[]
) LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    microsecond CONSTANT interval := '1 microsecond';
    f bikesched_filter := bikesched_parse_filter(filter);
    low timestamptz := greatest(f.created_after, CASE WHEN NOT newest_first THEN past_time END, '-infinity');
    high timestamptz := least(f.created_before - microsecond, CASE WHEN newest_first THEN past_time END, 'infinity');
    buckets record;
    looked_up record;
    slice record;
    times timestamptz[];
    edge timestamptz;
    depth integer;
    skipped_in_all integer := 0;
BEGIN
    SELECT array_agg(state) AS states, array_agg(name) AS names, array_agg(queue) AS queues, count(*) AS count
    INTO buckets FROM bikesched_buckets_for(f);
    SELECT array_agg(id) AS ids, array_agg(created_at) AS times INTO looked_up
    FROM bikesched_look_up(f, newest_first, wanted + 1, past_time, past_id);
    depth := wanted / greatest(buckets.count, 1) + 1;
    ids := '{}';
    LOOP
        SELECT CASE WHEN newest_first THEN max(deep.created_at) ELSE min(deep.created_at) END INTO edge
        FROM unnest(buckets.states, buckets.names, buckets.queues) AS s (state, name, queue) CROSS JOIN LATERAL (
            (SELECT j.created_at FROM bikesched_jobs j
             WHERE newest_first AND (j.state, j.name, j.queue) = (s.state, s.name, s.queue)
               AND j.created_at BETWEEN low AND high ORDER BY j.created_at DESC OFFSET depth LIMIT 1)
            UNION ALL
            (SELECT j.created_at FROM bikesched_jobs j
             WHERE NOT newest_first AND (j.state, j.name, j.queue) = (s.state, s.name, s.queue)
               AND j.created_at BETWEEN low AND high ORDER BY j.created_at OFFSET depth LIMIT 1)) deep;

        WITH seen AS (
            SELECT job.* FROM unnest(buckets.states, buckets.names, buckets.queues) AS s (state, name, queue)
            CROSS JOIN LATERAL (
                SELECT j.id, j.created_at, bikesched_matches(j, f) AS matches FROM bikesched_jobs j
                WHERE (j.state, j.name, j.queue) = (s.state, s.name, s.queue)
                  AND j.created_at BETWEEN greatest(low, CASE WHEN newest_first THEN edge END)
                                       AND least(high, CASE WHEN NOT newest_first THEN edge END) OFFSET 0) job
            UNION ALL
            SELECT id, created_at, true FROM unnest(looked_up.ids, looked_up.times) AS j (id, created_at)
            WHERE j.created_at BETWEEN greatest(low, CASE WHEN newest_first THEN edge END)
                                   AND least(high, CASE WHEN NOT newest_first THEN edge END)
        ), best AS (
            SELECT * FROM seen
            WHERE matches AND (past_id IS NULL OR CASE WHEN newest_first THEN (created_at, id) < (past_time, past_id)
                                                       ELSE (created_at, id) > (past_time, past_id) END)
            ORDER BY CASE WHEN newest_first THEN created_at END DESC, CASE WHEN newest_first THEN id END DESC,
                     created_at, id
            LIMIT wanted + 1 - cardinality(ids)
        )
        SELECT array_agg(id) AS ids, array_agg(created_at) AS times,
               (SELECT count(*) FROM seen WHERE NOT matches) AS skipped
        INTO slice FROM best;
        ids := ids || slice.ids;
        times := times || slice.times;
        skipped_in_all := skipped_in_all + slice.skipped;
        EXIT WHEN cardinality(ids) > wanted OR edge IS NULL OR skipped_in_all >= 50000;
        IF newest_first THEN high := edge - microsecond; ELSE low := edge + microsecond; END IF;
        depth := least(depth * 4, greatest(wanted, 2000));
    END LOOP;

    IF cardinality(ids) > wanted THEN
        ids := ids[:wanted];
        past_time := times[wanted];
        past_id := ids[wanted];
    ELSE  -- move the cursor past `edge`, so that the next call does not read the same jobs
        past_time := CASE WHEN newest_first THEN edge - microsecond ELSE edge + microsecond END;
        past_id := repeat(CASE WHEN newest_first THEN 'f' ELSE '0' END, 32);
    END IF;
END $$;

-- As bikesched_find, but with the jobs themselves. Those that an error filter found by a step come with their steps.
CREATE OR REPLACE FUNCTION bikesched_list_jobs(
    filter text, newest_first boolean, wanted integer, INOUT past_time timestamptz, INOUT past_id uuid, OUT jobs text[]
) LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    error_part text := filter::jsonb->>'error';
    ids uuid[];
BEGIN
    SELECT * INTO past_time, past_id, ids FROM bikesched_find(filter, newest_first, wanted, past_time, past_id);
    jobs := ARRAY(
        SELECT bikesched_job_json(j.id, j.ended_at IS NULL AND bikesched_step_fails_with(j.id, error_part) IS TRUE)
        FROM bikesched_jobs j WHERE j.id = ANY (ids) ORDER BY j.created_at DESC, j.id DESC);
END $$;

-- Counting stops here. A larger number is an estimate.
CREATE OR REPLACE FUNCTION bikesched_exact_up_to() RETURNS integer IMMUTABLE RETURN :exact_up_to;

-- Estimates a count that is known to exceed that limit, from a sample of a thousand pages.
CREATE OR REPLACE FUNCTION bikesched_estimate_count(f bikesched_filter, in_lane text DEFAULT NULL) RETURNS bigint
LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    share real := least(1, 1000.0 * current_setting('block_size')::integer / pg_relation_size('bikesched_jobs'));
BEGIN
    RETURN greatest(bikesched_exact_up_to() + 1, (
        SELECT count(*) / share FROM bikesched_jobs j TABLESAMPLE SYSTEM (100 * share) REPEATABLE (0)
        WHERE bikesched_matches(j, f) AND (in_lane IS NULL OR j.lane = in_lane
                                           OR starts_with(j.lane, E'\t' || in_lane || E'\t'))));
END $$;

-- How many matching jobs these buckets of one state hold.
CREATE OR REPLACE FUNCTION bikesched_count_buckets(f bikesched_filter, of_state text, names text[], queues text[])
RETURNS bigint
LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    by_error boolean := f.error IS NOT NULL;
    low timestamptz := coalesce(f.created_after, '-infinity');
    high timestamptz := coalesce(f.created_before, 'infinity');
    counted bigint;
BEGIN
    SELECT count(*) INTO counted FROM (
        SELECT FROM unnest(names, queues) AS s (name, queue) CROSS JOIN LATERAL (
            SELECT FROM bikesched_jobs j  -- the index alone can answer this
            WHERE NOT by_error AND (j.state, j.name, j.queue) = (of_state, s.name, s.queue)
              AND j.created_at >= low AND j.created_at < high
            UNION ALL
            SELECT FROM bikesched_jobs j
            WHERE by_error AND (j.state, j.name, j.queue) = (of_state, s.name, s.queue)
              AND j.created_at >= low AND j.created_at < high AND bikesched_matches(j, f) OFFSET 0) job
        LIMIT bikesched_exact_up_to() + 1) some_jobs;
    f.states := ARRAY[of_state];
    RETURN CASE WHEN counted > bikesched_exact_up_to() THEN bikesched_estimate_count(f) ELSE counted END;
END $$;

CREATE OR REPLACE FUNCTION bikesched_count_jobs(filter text)
RETURNS TABLE (state text, count bigint) LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    f bikesched_filter := bikesched_parse_filter(filter);
BEGIN
    RETURN QUERY
    SELECT s.state, bikesched_count_buckets(f, s.state, array_agg(s.name), array_agg(s.queue))
    FROM bikesched_buckets_for(f) s GROUP BY s.state;
    FOR state, count IN
        SELECT j.state, count(*) FROM bikesched_look_up(f, NULL, bikesched_exact_up_to() + 1) j GROUP BY j.state
    LOOP
        IF count > bikesched_exact_up_to() AND NOT bikesched_is_keyed(f) THEN
            f.states := ARRAY[state];
            count := bikesched_estimate_count(f);
        END IF;
        RETURN NEXT;
    END LOOP;
END $$;

-- Divides a budget of rows to read among buckets, so that one huge bucket does not crowd out the others.
CREATE OR REPLACE FUNCTION bikesched_sample_sizes(f bikesched_filter, budget integer)
RETURNS TABLE (state text, name text, queue text, share integer, cut_short boolean)
LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    size integer;
    buckets_left integer;
BEGIN
    FOR state, name, queue, size, buckets_left IN
        SELECT sized.*, count(*) OVER (ORDER BY sized.size ROWS BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING) FROM (
            SELECT s.*, (SELECT count(*) FROM (
                SELECT FROM bikesched_jobs j WHERE (j.state, j.name, j.queue) = (s.state, s.name, s.queue)
                LIMIT budget + 1) some_jobs) AS size
            FROM bikesched_buckets_for(f) s OFFSET 0) sized
        ORDER BY sized.size
    LOOP
        share := least(size, greatest(budget / buckets_left, 1));
        cut_short := share < size;
        budget := budget - share;
        RETURN NEXT;
    END LOOP;
END $$;
