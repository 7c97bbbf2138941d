-- Selections: the jobs that an action would change, counted once and kept, so that it changes only those.

-- Those of these jobs that a retry would not refuse, on their own or with their parents.
CREATE OR REPLACE FUNCTION bikesched_retriable(ids uuid[], options jsonb)
RETURNS uuid[] LANGUAGE plpgsql :settings AS $$
DECLARE
    batch integer := CASE WHEN options ? 'from_step' THEN 1 ELSE 1000 END;  -- as they are planned when they are retried
    retriable uuid[] := '{}';
    children uuid[];
BEGIN
    WHILE ids <> '{}' LOOP  -- parents first, since their plans cover their children
        children := ARRAY(
            SELECT c.id FROM (SELECT j.id, j.parent_id FROM bikesched_jobs j WHERE j.id = ANY (ids) OFFSET 0) c
            WHERE c.parent_id IN (SELECT unnest(ids)));
        retriable := retriable || ARRAY(
            SELECT unnest(allowed.job_ids) FROM (
                SELECT array_agg(id) AS job_ids
                FROM unnest(ARRAY(SELECT unnest(ids) EXCEPT SELECT unnest(children))) WITH ORDINALITY AS given (id, n)
                GROUP BY n / batch) part
            CROSS JOIN LATERAL (
                SELECT array_agg(p.job_id) FILTER (WHERE p.step IS NULL) AS job_ids
                FROM unnest(bikesched_plan_retry(part.job_ids, options, false)) p
                GROUP BY p.root HAVING every(p.action <> 'refuse')) allowed
            INTERSECT SELECT unnest(ids));
        ids := ARRAY(SELECT unnest(children) EXCEPT SELECT unnest(retriable));
    END LOOP;
    RETURN retriable;
END $$;

-- Stores the jobs that match a filter and that the action would change, unless that selection is stored already.
-- `described` is the filter as it was given. Returns how many are in each state, how many more were `left_out` because
-- they refuse a retry or their parents need them, their errors, and the first of them.
CREATE OR REPLACE FUNCTION bikesched_select(
    selection uuid, verb text, filter text, described text, undo boolean, retry_options text,
    OUT states text, OUT left_out integer, OUT messages text, OUT examples text[]
) LANGUAGE plpgsql :settings AS $$
DECLARE
    f bikesched_filter := bikesched_parse_filter(filter);
    moment timestamptz := bikesched_now();
    matching record;
    excluded_ids uuid[];
    ids uuid[];
BEGIN
    INSERT INTO bikesched_selections VALUES (selection, 0, moment, verb, described, NULL) ON CONFLICT DO NOTHING;
    IF FOUND THEN
        SELECT coalesce(array_agg(id), '{}') AS ids, array_agg(id) FILTER (WHERE is_child) AS children
          INTO matching FROM (
            SELECT * FROM (
                SELECT job.* FROM bikesched_buckets_for(f) s CROSS JOIN LATERAL (
                    SELECT j.id, j.created_at, j.parent_id IS NOT NULL AS is_child FROM bikesched_jobs j
                    WHERE (j.state, j.name, j.queue) = (s.state, s.name, s.queue)
                      AND j.created_at BETWEEN coalesce(f.created_after, '-infinity') AND f.created_before
                      AND bikesched_matches(j, f) AND bikesched_would_change(j, verb, moment, undo) OFFSET 0) job
                UNION ALL
                SELECT j.id, j.created_at, j.parent_id IS NOT NULL FROM bikesched_jobs j
                WHERE j.id = ANY (ARRAY(SELECT id FROM bikesched_look_up(f, NULL, :max_int)))
                  AND bikesched_would_change(j, verb, moment, undo)
            ) unordered ORDER BY created_at, id) oldest_first;
        excluded_ids := CASE
            WHEN verb = 'delete' AND matching.children IS NOT NULL THEN bikesched_needed_children(matching.ids)
            WHEN verb = 'retry' THEN ARRAY(SELECT unnest(matching.ids)
                                           EXCEPT SELECT unnest(bikesched_retriable(matching.ids, retry_options::jsonb)))
            ELSE '{}' END;
        INSERT INTO bikesched_selections
        SELECT selection, 1 + n / 10000, moment, verb, NULL, array_agg(id ORDER BY n) FROM (
            SELECT * FROM unnest(matching.ids) WITH ORDINALITY AS job (id, n)
            WHERE NOT EXISTS (SELECT FROM unnest(excluded_ids) AS x (id) WHERE x.id = job.id)) kept
        GROUP BY 2;
    END IF;
    left_out := coalesce(cardinality(excluded_ids), 0);
    ids := ARRAY(SELECT unnest(s.job_ids) FROM bikesched_selections s WHERE s.id = selection ORDER BY s.part);
    states := (SELECT coalesce(json_object_agg(state, count), '{}') FROM (
        SELECT j.state, count(*) FROM bikesched_jobs j WHERE j.id = ANY (ids) GROUP BY j.state) counted);
    messages := bikesched_count_errors(ids);
    examples := ARRAY(SELECT bikesched_job_json(j.id, false) FROM bikesched_jobs j WHERE j.id = ANY (ids[:10])
                      ORDER BY j.created_at, j.id);
END $$;

-- The 20 most frequent causes of these jobs' errors, each with a message, and another if they differ. Of more than
-- 2,000 jobs, that many are read at even intervals, and the counts are scaled up.
CREATE OR REPLACE FUNCTION bikesched_count_errors(ids uuid[]) RETURNS json LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    size integer := least(cardinality(ids), 2000);
    stride numeric := cardinality(ids) / greatest(size, 1.0);
BEGIN
    RETURN (SELECT coalesce(json_agg(causes), '[]') FROM (
        SELECT round(count(*) * stride) AS count, min(line) AS message, nullif(max(line), min(line)) AS other_message
        FROM bikesched_jobs j CROSS JOIN LATERAL (SELECT bikesched_error_line(j.error) COLLATE "C") AS error (line)
        WHERE j.id = ANY (ARRAY(SELECT ids[1 + floor(n * stride)] FROM generate_series(0, size - 1) n))
          AND (j.error IS NULL) IS FALSE
        GROUP BY bikesched_error_cause(j.error) ORDER BY 1 DESC, 2 LIMIT 20) causes);
END $$;

-- The first part of a selection after that one. Part 0 has what it is for, and the others its jobs.
CREATE OR REPLACE FUNCTION bikesched_selection_part(selection uuid, after_part integer)
RETURNS SETOF bikesched_selections LANGUAGE plpgsql STABLE :settings AS $$
BEGIN
    RETURN QUERY SELECT * FROM bikesched_selections s WHERE s.id = selection AND s.part > after_part
      ORDER BY s.part LIMIT 1;
END $$;
