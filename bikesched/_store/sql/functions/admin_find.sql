-- Finding and counting jobs for operators. The cost depends on the size of the answer, not of the table.
-- A bucket is the jobs of one state, name and queue, which are adjacent in the index bikesched_jobs_shelves.

CREATE OR REPLACE FUNCTION bikesched_error_line(error jsonb) RETURNS text
IMMUTABLE RETURN (error->>'type') || coalesce(': ' || nullif(error->>'message', ''), '');

-- The text by which similar errors are grouped: the start of the line, without numbers, ids and any value that asyncpg
-- or PostgreSQL quotes. Cutting with a regular expression instead of split_part would take 50% longer.
CREATE OR REPLACE FUNCTION bikesched_error_group(line text) RETURNS text
IMMUTABLE RETURN regexp_replace(
    split_part(split_part(split_part(split_part(bikesched_left(line, 120) COLLATE "C",
        E'\n', 1), ' argument $', 1), ' syntax for type ', 1), ' value for enum ', 1),
    '\m[0-9a-f]*[0-9][-0-9a-f]*|(?<=_)\w*[0-9]\w*', '#', 'g');

-- Whether a job matches a filter. `ids` is left to an index lookup, since searching a long list for each job would take
-- quadratic time.
CREATE OR REPLACE FUNCTION bikesched_matches(j bikesched_jobs, f bikesched_filter) RETURNS boolean
STABLE RETURN coalesce(
    (f.states IS NULL OR j.state = ANY (f.states))
    AND (f.name IS NULL OR j.name = f.name) AND (f.queue IS NULL OR j.queue = f.queue)
    AND (f.reference IS NULL OR j.reference = f.reference) AND (f.parent IS NULL OR j.parent_id = f.parent)
    AND (f.search IS NULL OR j.id = f.search_id OR j.reference = f.search OR j.idempotency_key = f.search)
    AND (f.created_after IS NULL OR j.created_at >= f.created_after)
    AND (f.created_before IS NULL OR j.created_at < f.created_before)
    AND (f.error IS NULL OR strpos(lower(bikesched_error_line(j.error)), lower(f.error)) > 0)
    AND (f.error_group IS NULL OR starts_with(bikesched_error_line(j.error), split_part(f.error_group, '#', 1))
         AND bikesched_error_group(bikesched_error_line(j.error)) = f.error_group), false);

CREATE OR REPLACE FUNCTION bikesched_states() RETURNS text[]
IMMUTABLE RETURN :job_states::text[];

-- Whether the filter names ids, a reference, a parent or a search text, each of which has an index of its own.
CREATE OR REPLACE FUNCTION bikesched_is_keyed(f bikesched_filter) RETURNS boolean
IMMUTABLE RETURN num_nonnulls(f.ids, f.reference, f.parent, f.search) > 0;

-- The buckets that may hold matching jobs. There are none for a keyed filter, which bikesched_find_by_key answers.
CREATE OR REPLACE FUNCTION bikesched_buckets_for(f bikesched_filter) RETURNS TABLE (state text, name text, queue text)
LANGUAGE sql STABLE AS $$
    SELECT state, bucket.name, bucket.queue
    FROM unnest(coalesce(f.states, bikesched_states())) state, bikesched_buckets(state) bucket
    WHERE NOT bikesched_is_keyed(f) AND (state <> 'succeeded' OR coalesce(f.error, f.error_group) IS NULL)
      AND bucket.name = coalesce(f.name, bucket.name) AND bucket.queue = coalesce(f.queue, bucket.queue)
$$;

-- The jobs that match a keyed filter.
CREATE OR REPLACE FUNCTION bikesched_find_by_key(f bikesched_filter)
RETURNS TABLE (id uuid, created_at timestamptz, state text)
LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    ids uuid[] := f.ids;
    wanted_reference text := CASE WHEN f.ids IS NULL THEN coalesce(f.search, f.reference) END;
BEGIN
    IF ids IS NULL AND f.search IS NOT NULL THEN
        ids := f.search_id || ARRAY(
            SELECT k.job_id FROM bikesched_idempotency_keys k WHERE k.digest = ANY (ARRAY(
                SELECT DISTINCT bikesched_digest(bucket.name, f.search)
                FROM unnest(bikesched_states()) AS each (state), bikesched_buckets(each.state) bucket)));
    END IF;
    -- IS TRUE keeps the rest of the filter out of the choice of an index.
    RETURN QUERY
    SELECT j.id, j.created_at, j.state COLLATE "default" FROM bikesched_jobs j
    WHERE j.id = ANY (ids) AND (j.reference = wanted_reference) IS NOT TRUE AND bikesched_matches(j, f) IS TRUE
    UNION ALL
    SELECT j.id, j.created_at, j.state COLLATE "default" FROM bikesched_jobs j
    WHERE j.reference = wanted_reference AND bikesched_matches(j, f) IS TRUE
    UNION ALL
    SELECT j.id, j.created_at, j.state COLLATE "default" FROM bikesched_jobs j
    WHERE j.parent_id = f.parent AND ids IS NULL AND wanted_reference IS NULL AND bikesched_matches(j, f) IS TRUE;
END $$;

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
    f bikesched_filter := jsonb_populate_record(NULL::bikesched_filter, filter::jsonb);
    low timestamptz := greatest(f.created_after, CASE WHEN NOT newest_first THEN past_time END, '-infinity');
    high timestamptz := least(f.created_before - microsecond, CASE WHEN newest_first THEN past_time END, 'infinity');
    buckets record;
    slice record;
    times timestamptz[];
    edge timestamptz;
    depth integer;
    skipped_in_all integer := 0;
BEGIN
    SELECT array_agg(state) AS states, array_agg(name) AS names, array_agg(queue) AS queues, count(*) AS count
    INTO buckets FROM bikesched_buckets_for(f);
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
            SELECT id, created_at, true FROM bikesched_find_by_key(f) WHERE bikesched_is_keyed(f)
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
        EXIT WHEN cardinality(ids) > wanted OR edge IS NULL OR skipped_in_all >= 5000;
        IF newest_first THEN high := edge - microsecond; ELSE low := edge + microsecond; END IF;
        depth := least(depth * 4, greatest(wanted, 1000));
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

CREATE OR REPLACE FUNCTION bikesched_list_jobs(
    filter text, wanted integer, INOUT past_time timestamptz, INOUT past_id uuid, OUT jobs text[]
) LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    ids uuid[];
BEGIN
    SELECT * INTO past_time, past_id, ids FROM bikesched_find(filter, true, wanted, past_time, past_id);
    jobs := ARRAY(SELECT bikesched_job_json(j.id, false) FROM bikesched_jobs j WHERE j.id = ANY (ids)
                  ORDER BY j.created_at DESC, j.id DESC);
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
        WHERE bikesched_matches(j, f) AND (in_lane IS NULL OR j.lane = in_lane)));
END $$;

-- How many matching jobs these buckets of one state hold.
CREATE OR REPLACE FUNCTION bikesched_count_buckets(f bikesched_filter, of_state text, names text[], queues text[])
RETURNS bigint
LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    by_error boolean := coalesce(f.error, f.error_group) IS NOT NULL;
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
    f bikesched_filter := jsonb_populate_record(NULL::bikesched_filter, filter::jsonb);
BEGIN
    RETURN QUERY
    SELECT s.state, bikesched_count_buckets(f, s.state, array_agg(s.name), array_agg(s.queue))
    FROM bikesched_buckets_for(f) s GROUP BY s.state
    UNION ALL
    SELECT j.state, count(*) FROM bikesched_find_by_key(f) j WHERE bikesched_is_keyed(f) GROUP BY j.state;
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

-- The references and idempotency keys that contain a text, among the newest jobs that have not succeeded.
CREATE OR REPLACE FUNCTION bikesched_similar_keys(part text)
RETURNS TABLE (key text) LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    f bikesched_filter;
BEGIN
    f.states := array_remove(bikesched_states(), 'succeeded');
    RETURN QUERY
    SELECT DISTINCT candidate COLLATE "default" FROM bikesched_sample_sizes(f, 20000) s CROSS JOIN LATERAL (
        SELECT j.reference, j.idempotency_key FROM bikesched_jobs j
        WHERE (j.state, j.name, j.queue) = (s.state, s.name, s.queue) ORDER BY j.created_at DESC LIMIT s.share) job
    CROSS JOIN unnest(ARRAY[job.reference, job.idempotency_key]) candidate
    WHERE strpos(lower(candidate), lower(part COLLATE "C")) > 0 ORDER BY 1 LIMIT 10;
END $$;
