-- Operators' filters: whether a job matches one, and which index finds the jobs that do. A filter is answered in one of
-- three ways: by a key that few jobs share, by a label that very many may share, or else bucket by bucket.

CREATE OR REPLACE FUNCTION bikesched_states() RETURNS text[]
IMMUTABLE RETURN :job_states::text[];

-- The plain part of a concealed text, or all of any other. See secrets.sql.
CREATE OR REPLACE FUNCTION bikesched_headline(text text) RETURNS text
IMMUTABLE RETURN split_part(text, E'\n$concealed:', 1);

CREATE OR REPLACE FUNCTION bikesched_error_line(error jsonb) RETURNS text
IMMUTABLE RETURN (error->>'type') || coalesce(': ' || nullif(error->>'message', ''), '');

-- Whether an error's line has that text, in any letter case. Folding only ASCII letters is several times faster.
CREATE OR REPLACE FUNCTION bikesched_error_has(error jsonb, part text) RETURNS boolean
STABLE RETURN CASE WHEN octet_length(part) = length(part)
    THEN strpos(lower(bikesched_headline(bikesched_error_line(error)) COLLATE "C"), lower(part COLLATE "C"))
    ELSE strpos(lower(bikesched_headline(bikesched_error_line(error))), lower(part)) END > 0;

-- Whether a step that is to be tried again last failed with that text.
CREATE OR REPLACE FUNCTION bikesched_step_fails_with(job uuid, part text) RETURNS boolean
LANGUAGE plpgsql STABLE STRICT :settings AS $$
BEGIN
    RETURN EXISTS (SELECT FROM bikesched_steps s
                   WHERE s.job_id = job AND s.state IN ('waiting', 'due') AND bikesched_error_has(s.error, part));
END $$;

-- The cause that an `error_group` of 16 hex digits stands for: see bikesched_error_cause.
CREATE OR REPLACE FUNCTION bikesched_cause_of_group(error_group text) RETURNS bigint
STABLE RETURN ('x' || error_group)::bit(64)::bigint;

-- Reads a filter. Its `node` and `event` become `ids`.
CREATE OR REPLACE FUNCTION bikesched_parse_filter(filter text) RETURNS bikesched_filter
LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    f bikesched_filter := jsonb_populate_record(NULL::bikesched_filter, filter::jsonb);
    ids uuid[];
BEGIN
    IF f.node IS NOT NULL THEN
        ids := ARRAY(
            WITH node AS (SELECT * FROM bikesched_nodes n WHERE f.node IN (n.name, n.id::text) AND NOT n.stopped)
            SELECT j.id FROM bikesched_jobs j WHERE j.state = 'running' AND j.node_id IN (SELECT id FROM node)
            UNION SELECT unnest(interrupted) FROM node WHERE dead);
        f.ids := ARRAY(SELECT unnest(ids) INTERSECT SELECT unnest(coalesce(f.ids, ids)));
    END IF;
    IF f.event IS NOT NULL THEN
        ids := ARRAY(SELECT s.job_id FROM bikesched_steps s WHERE s.event_id = f.event);
        f.ids := ARRAY(SELECT unnest(ids) INTERSECT SELECT unnest(coalesce(f.ids, ids)));
    END IF;
    RETURN f;
END $$;

-- Whether a job matches a filter. `ids` is left to an index lookup, since searching a long list for each job would take
-- quadratic time.
CREATE OR REPLACE FUNCTION bikesched_matches(j bikesched_jobs, f bikesched_filter) RETURNS boolean
STABLE RETURN coalesce(
    (f.states IS NULL OR j.state = ANY (f.states))
    AND (f.name IS NULL OR j.name = f.name) AND (f.queue IS NULL OR j.queue = f.queue)
    AND (f.reference IS NULL OR j.reference = f.reference) AND (f.parent IS NULL OR j.parent_id = f.parent)
    AND (f.search IS NULL OR j.id = f.search_id OR j.reference = f.search OR j.idempotency_key = f.search)
    AND (f.group_key IS NULL OR j.group_key = f.group_key) AND (f.recurrence IS NULL OR j.recurrence_id = f.recurrence)
    AND (f.created_after IS NULL OR j.created_at >= f.created_after)
    AND (f.created_before IS NULL OR j.created_at < f.created_before)
    AND (f.error IS NULL OR bikesched_error_has(j.error, f.error)
         OR j.ended_at IS NULL AND j.run > 0 AND bikesched_step_fails_with(j.id, f.error))
    AND (f.error_group IS NULL
         OR j.ended_at IS NOT NULL
           AND bikesched_error_cause(j.error) = bikesched_cause_of_group(f.error_group)), false);

CREATE OR REPLACE FUNCTION bikesched_is_keyed(f bikesched_filter) RETURNS boolean
IMMUTABLE RETURN num_nonnulls(f.ids, f.reference, f.parent, f.search) > 0;

CREATE OR REPLACE FUNCTION bikesched_is_labelled(f bikesched_filter) RETURNS boolean
IMMUTABLE RETURN num_nonnulls(f.error_group, f.recurrence, f.group_key) > 0;

-- The buckets that may hold matching jobs which bikesched_look_up does not find.
CREATE OR REPLACE FUNCTION bikesched_buckets_for(f bikesched_filter) RETURNS TABLE (state text, name text, queue text)
LANGUAGE sql STABLE AS $$
    SELECT state, bucket.name, bucket.queue
    FROM unnest(coalesce(f.states, bikesched_states())) state, bikesched_buckets(state) bucket
    WHERE NOT bikesched_is_keyed(f) AND NOT bikesched_is_labelled(f)
      AND (f.error IS NULL OR state <> 'succeeded' AND state <> ALL (:live_states::text[]))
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

-- The live jobs that match a filter with an `error`, by their own error or by that of a step.
CREATE OR REPLACE FUNCTION bikesched_find_failing(f bikesched_filter)
RETURNS TABLE (id uuid, created_at timestamptz, state text) LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    part text := f.error;
    by_step uuid[] := ARRAY(SELECT s.job_id FROM bikesched_steps s
                            WHERE s.error IS NOT NULL AND s.ended_at IS NULL AND bikesched_error_has(s.error, part));
BEGIN
    f.error := NULL;
    RETURN QUERY
    SELECT j.id, j.created_at, j.state COLLATE "default" FROM bikesched_jobs j
    WHERE j.error IS NOT NULL AND j.ended_at IS NULL AND bikesched_error_has(j.error, part) AND bikesched_matches(j, f)
    UNION ALL
    SELECT j.id, j.created_at, j.state COLLATE "default" FROM bikesched_jobs j
    WHERE j.id = ANY (by_step) AND j.ended_at IS NULL AND bikesched_error_has(j.error, part) IS NOT TRUE
      AND bikesched_matches(j, f);
END $$;

-- The first `wanted` jobs of each state that match a labelled filter, after the cursor. With NULL for `newest_first`
-- they are in no order. The three labels' indexes have one shape, so one query is planned for whichever applies.
CREATE OR REPLACE FUNCTION bikesched_find_by_label(
    f bikesched_filter, newest_first boolean, wanted integer, past_time timestamptz, past_id uuid
) RETURNS TABLE (id uuid, created_at timestamptz, state text) LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    cause bigint := bikesched_cause_of_group(f.error_group);
    low timestamptz := greatest(f.created_after, CASE WHEN NOT newest_first THEN past_time END, '-infinity');
    high timestamptz := least(f.created_before, CASE WHEN newest_first THEN past_time END, 'infinity');
BEGIN
    f.error_group := NULL;  -- the index has the cause, which is slow to work out again
    RETURN QUERY EXECUTE format($query$
        SELECT job.* FROM unnest($1) AS each (state) CROSS JOIN LATERAL (
            SELECT j.id, j.created_at, j.state COLLATE "default" FROM bikesched_jobs j
            WHERE %s AND j.state = each.state
              AND j.created_at BETWEEN $4 AND $5 AND bikesched_matches(j, $2) %s) job
        $query$,
        CASE WHEN cause IS NOT NULL
             THEN 'bikesched_error_cause(j.error) = $3 AND j.error IS NOT NULL AND j.ended_at IS NOT NULL'
             WHEN f.recurrence IS NOT NULL
               THEN 'hashtextextended(j.recurrence_id, 0) = $3 AND j.recurrence_id IS NOT NULL'
             ELSE 'hashtextextended(j.group_key, 0) = $3 AND j.group_key IS NOT NULL' END,
        -- The index has no ids. Ordering by them too could make the planner sort all jobs of the label.
        CASE newest_first
            WHEN true THEN 'AND ((j.created_at, j.id) < ($6, $7)) IS NOT FALSE
                            ORDER BY j.created_at DESC FETCH FIRST $8 ROWS WITH TIES'
            WHEN false THEN 'AND ((j.created_at, j.id) > ($6, $7)) IS NOT FALSE
                             ORDER BY j.created_at FETCH FIRST $8 ROWS WITH TIES'
            ELSE 'LIMIT $8' END)
    USING coalesce(f.states, bikesched_states()), f,
          coalesce(cause, hashtextextended(coalesce(f.recurrence, f.group_key), 0)),
            low, high, past_time, past_id, wanted;
END $$;

-- The matching jobs that are not found bucket by bucket: at least the first `wanted` of each state after the cursor.
CREATE OR REPLACE FUNCTION bikesched_look_up(
    f bikesched_filter, newest_first boolean, wanted integer,
    past_time timestamptz DEFAULT NULL, past_id uuid DEFAULT NULL
) RETURNS TABLE (id uuid, created_at timestamptz, state text) LANGUAGE sql STABLE AS $$
    SELECT * FROM bikesched_find_by_key(f) WHERE bikesched_is_keyed(f)
    UNION ALL
    SELECT * FROM bikesched_find_by_label(f, newest_first, wanted, past_time, past_id)
    WHERE NOT bikesched_is_keyed(f) AND bikesched_is_labelled(f)
    UNION ALL
    SELECT * FROM bikesched_find_failing(f)
    WHERE NOT bikesched_is_keyed(f) AND NOT bikesched_is_labelled(f) AND f.error IS NOT NULL
$$;
