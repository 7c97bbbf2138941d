-- Reading and replacing the stored values, a column and a batch at a time, for admin.reencrypt().

-- Every column that holds what a serializer wrote. A column comes before those that its values are copied to.
-- `form` says how _codec/reencryption.py finds the values in it, with the help of the expression `context`.
CREATE OR REPLACE FUNCTION bikesched_value_columns() RETURNS TABLE (
    number integer, table_name text, keys text[], column_name text, form text, context text
) LANGUAGE sql IMMUTABLE AS $$
    SELECT n, 'bikesched_' || t, k::text[], c, f, coalesce(x, 'NULL') FROM (VALUES
        (1, 'recurrences', '{id}', 'payload', 'value', NULL),
        (2, 'recurrences', '{id}', 'error', 'line', NULL),
        (3, 'messages', '{id}', 'payload', 'value', NULL),
        (4, 'messages', '{id}', 'start_payload', 'value', NULL),
        (5, 'events', '{id}', 'payload', 'value', NULL),
        (6, 'event_payloads', '{event_id}', 'payload', 'value', NULL),
        (7, 'parked_outcomes', '{job_id,run}', 'result', 'value', NULL),
        (8, 'parked_outcomes', '{job_id,run}', 'other', 'outcomes', NULL),
        (9, 'jobs', '{id}', 'payload', 'value', NULL),
        (10, 'jobs', '{id}', 'result', 'value', NULL),
        (11, 'jobs', '{id}', 'error', 'error', 'bikesched_steps_in_headline(t.id, t.error)'),
        (12, 'jobs', '{id}', 'cancel_reason', 'reason', NULL),
        (13, 'jobs', '{id}', 'progress', 'progress', NULL),
        (14, 'jobs', '{id}', 'divergence', 'divergence', NULL),
        (15, 'steps', '{job_id,name}', 'result', 'step', 'ARRAY[t.kind, t.name, t.state]'),
        (16, 'steps', '{job_id,name}', 'error', 'error', 'ARRAY[t.name]'),
        (17, 'step_attempts', '{job_id,step,started_at}', 'error', 'error', 'ARRAY[t.step]'),
        (18, 'history', '{id}', 'error', 'error', NULL),
        (19, 'stream_items', '{job_id,stream,position}', 'items', 'items', NULL),
        (20, 'actions', '{job_id,call_id}', 'reason', 'note', 'ARRAY[t.action]'),
        (21, 'audit', '{id}', 'reason', 'note', 'ARRAY[t.action]')
    ) AS given (n, t, k, c, f, x)
$$;

-- The steps that a job's plain error is to name once it is concealed.
CREATE OR REPLACE FUNCTION bikesched_steps_in_headline(job uuid, error jsonb) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE
        WHEN bikesched_is_concealed(error->>'message') THEN NULL
        WHEN error->>'type' IN ('SerializationError', 'UsageError') THEN ARRAY(
            SELECT s.name::text FROM bikesched_steps s WHERE s.job_id = job AND s.state = 'failed'
              AND bikesched_is_same_misuse(bikesched_steps_in_headline.error, s.name, s.error))
        ELSE bikesched_ending_steps(job) END;
END $$;

-- Looks at the rows after the one whose key is `after`, until it has seen `wanted` or has a batch of values that do not
-- begin with `header`. The last row that it returns has the key to go on from, and may have no value.
CREATE OR REPLACE FUNCTION bikesched_values_to_rewrite(column_number integer, header text, after text, wanted integer)
RETURNS TABLE (key text, stored text, context text[]) LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    c record;
    seen record;
    bytes bigint := 0;
    found_values integer := 0;
BEGIN
    SELECT v.*, k.* INTO c FROM bikesched_value_columns() v, LATERAL (
        SELECT string_agg(format('t.%I', name), ', ' ORDER BY n) AS key_list,
               string_agg(format('%L, t.%I', name, name), ', ') AS key_object,
               string_agg(quote_nullable(after::jsonb->>name), ', ' ORDER BY n) AS after_list
        FROM unnest(v.keys) WITH ORDINALITY AS key_column (name, n)) k
    WHERE v.number = column_number;
    FOR seen IN EXECUTE format($query$
        SELECT jsonb_build_object(%1$s)::text AS key, CASE WHEN NOT starts_with(t.%2$I::text, $1) THEN t.%2$I::text END AS stored,
               CASE WHEN t.%2$I IS NOT NULL THEN (%3$s)::text[] END AS context
        FROM %4$I t WHERE %5$s ORDER BY %6$s LIMIT $2
        $query$, c.key_object, c.column_name, c.context, c.table_name,
        CASE WHEN after IS NULL THEN 'true' ELSE format('(%s) > (%s)', c.key_list, c.after_list) END, c.key_list)
        USING header, wanted
    LOOP
        key := seen.key;
        stored := seen.stored;
        context := seen.context;
        CONTINUE WHEN stored IS NULL;
        RETURN NEXT;
        bytes := bytes + octet_length(stored);
        found_values := found_values + 1;
        EXIT WHEN bytes >= bikesched_batch_bytes() OR found_values >= 500;
    END LOOP;
    IF key IS NOT NULL AND stored IS NULL THEN
        RETURN NEXT;
    END IF;
END $$;

-- Replaces the values that still have the digests with which they were read, and returns how many. It skips locked
-- rows, so it waits for nothing and cannot deadlock.
CREATE OR REPLACE FUNCTION bikesched_rewrite_values(column_number integer, keys text[], digests bytea[], texts text[])
RETURNS integer LANGUAGE plpgsql :settings AS $$
DECLARE
    c record;
    changed integer;
BEGIN
    SELECT v.table_name, v.column_name, v.form, k.* INTO c FROM bikesched_value_columns() v, LATERAL (
        SELECT string_agg(format('t.%1$I = k.%1$I', name), ' AND ') AS is_given,
               -- No hash join can use this form, so each row is looked up by its whole key.
               string_agg(format('t.%1$I = ANY (ARRAY[k.%1$I])', name), ' AND ') AS is_locked,
               string_agg(format('t.%I', name), ', ') AS key_list
        FROM unnest(v.keys) name) k
    WHERE v.number = column_number;
    EXECUTE format($query$
        WITH k AS MATERIALIZED (
            SELECT locked.*, g.new_text FROM unnest($1, $2, $3) AS g (key, digest, new_text),
                jsonb_populate_record(NULL::%1$I, g.key::jsonb) k,
                LATERAL (SELECT %3$s FROM %1$I t WHERE %4$s AND sha256(convert_to(t.%2$I::text, 'UTF8')) = g.digest
                         FOR NO KEY UPDATE SKIP LOCKED) locked)
        UPDATE %1$I t SET %2$I = k.new_text::%6$s %7$s FROM k WHERE %5$s
        $query$, c.table_name, c.column_name, c.key_list, c.is_given, c.is_locked,
        CASE c.form WHEN 'error' THEN 'jsonb' ELSE 'text' END,
        -- Version 1 said only in its error's text which steps had ended a job.
        CASE WHEN (c.table_name, c.column_name) = ('bikesched_jobs', 'error')
             THEN ', ended_by = CASE WHEN t.ending = ''failed'' THEN bikesched_ending_steps(t.id) ELSE t.ended_by END' END)
    USING keys, digests, texts;
    GET DIAGNOSTICS changed = ROW_COUNT;
    RETURN changed;
END $$;
