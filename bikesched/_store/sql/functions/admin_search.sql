-- Searching for jobs by what a person types, and the names that are in use.

-- The newest 20,000 jobs that match a filter, shared fairly among its buckets.
CREATE OR REPLACE FUNCTION bikesched_recent_jobs(f bikesched_filter)
RETURNS TABLE (id uuid, reference text, idempotency_key text) LANGUAGE sql STABLE AS $$
    SELECT job.* FROM bikesched_sample_sizes(f, 20000) s CROSS JOIN LATERAL (
        SELECT j.id, j.reference, j.idempotency_key FROM bikesched_jobs j
        WHERE (j.state, j.name, j.queue) = (s.state, s.name, s.queue) ORDER BY j.created_at DESC LIMIT s.share) job
    UNION ALL
    SELECT j.id, j.reference, j.idempotency_key FROM bikesched_jobs j
    WHERE j.id = ANY (ARRAY(SELECT id FROM bikesched_look_up(f, true, 3000) ORDER BY created_at DESC LIMIT 20000))
$$;

-- The references and idempotency keys that contain a text, among the newest jobs that have not succeeded.
CREATE OR REPLACE FUNCTION bikesched_similar_keys(part text)
RETURNS TABLE (key text) LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    f bikesched_filter;
BEGIN
    f.states := array_remove(bikesched_states(), 'succeeded');
    RETURN QUERY
    SELECT DISTINCT candidate COLLATE "default"
    FROM bikesched_recent_jobs(f) job CROSS JOIN unnest(ARRAY[job.reference, job.idempotency_key]) candidate
    WHERE strpos(lower(candidate), lower(part COLLATE "C")) > 0 ORDER BY 1 LIMIT 10;
END $$;

-- The jobs that match a filter and have one of these ids, references or idempotency keys.
CREATE OR REPLACE FUNCTION bikesched_ids_by_key(f bikesched_filter, keys text[]) RETURNS uuid[]
LANGUAGE plpgsql STABLE :settings AS $$
BEGIN
    RETURN ARRAY(
        SELECT DISTINCT j.id FROM unnest(keys) key,
             bikesched_find_by_key(jsonb_populate_record(f, jsonb_build_object('search', key))) j);
END $$;

-- The jobs that a person may mean, parents first, by the first of these ways that finds any:
--   1. the text as it is, or an id that starts with `id_start` and ends with `id_end`;
--   2. its other `spellings`;
--   3. its `number` after the prefix of any recent reference, so that #4711 finds an old order-4711;
--   4. a reference that starts with it, or a recent job whose id, reference or key is LIKE all of its `words`.
CREATE OR REPLACE FUNCTION bikesched_search(
    filter text, typed text, id_start text, id_end text, spellings text[], number text, words text[], wanted integer
) RETURNS TABLE (info text) LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    f bikesched_filter := bikesched_parse_filter(filter);
    patterns text[] := ARRAY(SELECT lower(word COLLATE "C") FROM unnest(words) word);
    recent record;
    ids uuid[];
BEGIN
    ids := bikesched_ids_by_key(f, ARRAY[typed]) || ARRAY(
        SELECT j.id FROM bikesched_jobs j WHERE j.id = ANY (ARRAY(
            SELECT j.id FROM bikesched_jobs j
            WHERE j.id BETWEEN rpad(id_start, 32, '0')::uuid AND rpad(id_start, 32, 'f')::uuid
              AND right(j.id::text, length(id_end)) = id_end LIMIT 1000))
          AND bikesched_matches(j, f) AND (f.ids IS NULL OR j.id = ANY (f.ids)));
    IF ids = '{}' THEN
        ids := bikesched_ids_by_key(f, spellings);
    END IF;
    IF ids = '{}' THEN
        SELECT array_agg(DISTINCT prefix || number) FILTER (
                   WHERE prefix <> j.reference AND lower(prefix || number) LIKE ALL (patterns)) AS numbered,
               array_agg(j.id) FILTER (
                   WHERE lower(concat(j.reference, ' ', j.idempotency_key) COLLATE "C") LIKE ALL (patterns)
                      OR length(typed) = 6 AND right(j.id::text, 6) = lower(typed)) AS ids
        INTO recent FROM bikesched_recent_jobs(f) j, rtrim(j.reference COLLATE "C", '0123456789') prefix;
        ids := ARRAY(SELECT j.id FROM bikesched_jobs j WHERE j.reference = ANY (recent.numbered)
                       AND bikesched_matches(j, f) AND (f.ids IS NULL OR j.id = ANY (f.ids)));
        IF ids = '{}' THEN
            ids := recent.ids || ARRAY(
                SELECT near.id FROM (
                    SELECT j.id, j.reference, bikesched_matches(j, f) AS matches FROM bikesched_jobs j
                    WHERE j.reference >= typed ORDER BY j.reference LIMIT 1000) near
                WHERE starts_with(near.reference, typed) AND near.matches AND (f.ids IS NULL OR near.id = ANY (f.ids)));
        END IF;
    END IF;
    RETURN QUERY
    SELECT bikesched_job_json(best.id, false) FROM (
        SELECT j.id FROM bikesched_jobs j WHERE j.id = ANY (ids)
        ORDER BY j.parent_id IS NOT NULL, j.created_at DESC, j.id DESC LIMIT wanted) best;
END $$;

-- The job names and queues that a handler declares, a node works on or a job has, and the names of events that are kept
-- or awaited. A job that was scheduled by hand makes nothing known, since its name may be the mistake.
CREATE OR REPLACE FUNCTION bikesched_known(OUT names text[], OUT queues text[], OUT events text[])
LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    names_of_jobs text[];
    queues_of_jobs text[];
BEGIN
    SELECT array_agg(b.name), array_agg(b.queue) INTO names_of_jobs, queues_of_jobs
    FROM unnest(bikesched_states()) AS each (state), bikesched_buckets(each.state) b CROSS JOIN LATERAL (
        SELECT j.id FROM bikesched_jobs j WHERE (j.state, j.name, j.queue) = (each.state, b.name, b.queue)
        ORDER BY j.created_at LIMIT 1) oldest
    WHERE each.state = 'succeeded' OR NOT EXISTS (
        SELECT FROM bikesched_audit a
        WHERE a.subject = b.name COLLATE "default" AND a.action = 'schedule' AND oldest.id = ANY (a.job_ids) OFFSET 0);
    names := ARRAY(SELECT h.name FROM bikesched_handlers h UNION SELECT unnest(n.handlers) FROM bikesched_nodes n
                   UNION SELECT unnest(names_of_jobs) ORDER BY 1);
    queues := ARRAY(SELECT h.queue FROM bikesched_handlers h UNION SELECT unnest(n.queues) FROM bikesched_nodes n
                    UNION SELECT unnest(queues_of_jobs) UNION SELECT 'default' ORDER BY 1);
    events := ARRAY(
        WITH RECURSIVE published (name) AS (
            SELECT min(e.name) FROM bikesched_events e
            UNION ALL
            SELECT (SELECT min(e.name) FROM bikesched_events e WHERE e.name > p.name) FROM published p
            WHERE p.name IS NOT NULL
        )
        (SELECT name FROM published WHERE name IS NOT NULL LIMIT 1000)
        UNION
        SELECT event->>1 FROM (SELECT * FROM bikesched_waits LIMIT 2000) w CROSS JOIN LATERAL (
            SELECT s.events FROM bikesched_steps s WHERE s.job_id = w.job_id AND s.name = w.step OFFSET 0) s,
            jsonb_array_elements(s.events) event
        ORDER BY 1);
END $$;
