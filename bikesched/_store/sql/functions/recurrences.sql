-- Recurrences: what is stored of them, and how callers set, control and read them.

-- The declared fields of a recurrence as one value, to tell whether setting it again changes anything.
CREATE OR REPLACE FUNCTION bikesched_declared_fields(r bikesched_recurrences) RETURNS text
STABLE RETURN ROW(r.rule, r.missed, r.first_at, r.until, r.max_count, r.name, r.payload, r.queue, r.priority,
                  r.attempts, r.run_timeout, r.reference, r.group_key, r.start_within, r.metadata, r.deleted)::text;

-- Whether a recurrence was declared on a handler, and none of the nodes that declared it is alive.
CREATE OR REPLACE FUNCTION bikesched_is_dormant(declared_by uuid[]) RETURNS boolean
RETURN declared_by IS NOT NULL AND NOT EXISTS (
    SELECT FROM bikesched_nodes n WHERE n.id = ANY (declared_by) AND bikesched_is_beating(n.id, n.seen_at, n.expires_at));

CREATE OR REPLACE FUNCTION bikesched_null_if_after(moment timestamptz, until timestamptz) RETURNS timestamptz
IMMUTABLE RETURN CASE WHEN moment > until THEN NULL ELSE moment END;

-- How many occurrences remain after a recurrence is changed. Those that have run count against the new limit too, so
-- that changing the payload of twelve monthly payments does not add payments. The count restarts with a new `first_at`,
-- or with a new rule for a recurrence that has finished.
CREATE OR REPLACE FUNCTION bikesched_ticks_left(known bikesched_recurrences, given bikesched_recurrences)
RETURNS integer
IMMUTABLE RETURN given.max_count - CASE
    WHEN known.deleted OR known.max_count IS NULL OR known.next_at IS NULL AND given.rule <> known.rule
      OR given.first_at IS NOT NULL AND given.first_at IS DISTINCT FROM known.first_at THEN 0
    ELSE known.max_count - known.remaining END;

-- Creates or updates recurrences. Takes a JSON array of rows with distinct ids, in which `next_at` is the rule's first
-- time from now.
CREATE OR REPLACE FUNCTION bikesched_set_recurrences(shared boolean, definitions text, node uuid)
RETURNS void LANGUAGE plpgsql :settings AS $$
DECLARE
    given bikesched_recurrences[] := ARRAY(
        SELECT g FROM jsonb_populate_recordset(NULL::bikesched_recurrences, definitions::jsonb) g);
    earliest timestamptz;
BEGIN
    PERFORM set_config('lock_timeout', '5ms', true) WHERE shared;
    WITH stored AS (
        INSERT INTO bikesched_recurrences AS r (
            id, rule, description, delay, missed, first_at, until, max_count, name, payload, queue, priority, attempts,
            run_timeout, reference, group_key, start_within, metadata, changed_by, changed_at, remaining, next_at)
        SELECT g.id, g.rule, g.description, g.delay, g.missed, g.first_at, g.until, g.max_count, g.name, g.payload,
               g.queue, g.priority, g.attempts, g.run_timeout, g.reference, g.group_key, g.start_within, g.metadata,
               coalesce(g.changed_by, (SELECT n.name FROM bikesched_nodes n WHERE n.id = node), 'a starting node'),
               bikesched_now(), g.max_count, bikesched_null_if_after(
                   CASE WHEN g.first_at IS NULL OR g.first_at <= known.last_due_at THEN g.next_at ELSE g.first_at END,
                   g.until)
        FROM unnest(given) g LEFT JOIN bikesched_recurrences known ON known.id = ANY (ARRAY[g.id])
        -- Leave an unchanged one unlocked.
        WHERE known.id IS NULL OR bikesched_declared_fields(known) <> bikesched_declared_fields(g)
        ORDER BY g.id
        ON CONFLICT (id) DO UPDATE
        SET revision = excluded.revision, rule = excluded.rule, description = excluded.description,
            delay = excluded.delay, missed = excluded.missed, first_at = excluded.first_at, until = excluded.until,
            max_count = excluded.max_count, name = excluded.name, payload = excluded.payload, queue = excluded.queue,
            priority = excluded.priority, attempts = excluded.attempts, run_timeout = excluded.run_timeout,
            reference = excluded.reference, group_key = excluded.group_key, start_within = excluded.start_within,
            metadata = excluded.metadata, changed_by = excluded.changed_by, changed_at = excluded.changed_at,
            deleted = false, error = NULL, (remaining, next_at) = (
                SELECT ticks_left, CASE
                    WHEN ticks_left <= 0 THEN NULL
                    WHEN r.next_at IS NULL OR (r.rule, r.first_at) IS DISTINCT FROM (excluded.rule, excluded.first_at)
                    THEN excluded.next_at
                    -- Keep the next time, or frequent changes of payload would postpone it for ever.
                    ELSE bikesched_null_if_after(r.next_at, excluded.until) END
                FROM bikesched_ticks_left(r, excluded) AS ticks_left)
        WHERE bikesched_declared_fields(r) <> bikesched_declared_fields(excluded)
        RETURNING r.id, r.name, r.description, r.changed_by, r.changed_at, r.due_at
    ), audited AS (
        INSERT INTO bikesched_audit (id, at, actor, action, kind, subject, detail, count, job_ids)
        SELECT gen_random_uuid(), changed_at, changed_by, 'set', 'recurrence', id,
               jsonb_build_object('name', name, 'rule', description), 1, '{}'
        FROM stored
    )
    SELECT min(due_at) INTO earliest FROM stored;
    UPDATE bikesched_recurrences r
    SET declared_by = CASE WHEN node IS NOT NULL THEN node || ARRAY(
        SELECT n.id FROM bikesched_nodes n WHERE n.id = ANY (r.declared_by) AND n.id <> node) END
    FROM unnest(given) g WHERE r.id = ANY (ARRAY[g.id]) AND (node IS NOT NULL OR r.declared_by IS NOT NULL);
    -- Have the nodes check at once if a dormant recurrence may now be overdue, or if this is a caller's transaction,
    -- which may commit after the first occurrence is due.
    PERFORM bikesched_notify_timer('recurrence', CASE WHEN FOUND OR NOT shared THEN bikesched_now() ELSE earliest END);
END $$;

-- A serializer that encrypts writes another text each time, so only the caller can tell whether a payload has changed.
CREATE OR REPLACE FUNCTION bikesched_recurrence_payloads(ids text[]) RETURNS TABLE (id text, payload text)
LANGUAGE plpgsql STABLE :settings AS $$
BEGIN
    RETURN QUERY SELECT r.id COLLATE "default", r.payload FROM bikesched_recurrences r WHERE r.id = ANY (ids);
END $$;

-- `action` is 'pause', 'resume', 'run_now' or 'delete'. Returns whether there is such a recurrence.
CREATE OR REPLACE FUNCTION bikesched_control_recurrence(recurrence_id text, action text, request uuid, who text)
RETURNS boolean LANGUAGE plpgsql :settings AS $$
DECLARE
    due timestamptz;
BEGIN
    PERFORM set_config('lock_timeout', '5ms', true);
    IF bikesched_is_recorded(request) THEN
        RETURN true;
    END IF;
    UPDATE bikesched_recurrences r
    SET revision = gen_random_uuid(), paused = action = 'pause' OR action = 'run_now' AND r.paused,
        paused_by = CASE action WHEN 'pause' THEN coalesce(r.paused_by, who) WHEN 'run_now' THEN r.paused_by END,
        paused_at = CASE action WHEN 'pause' THEN coalesce(r.paused_at, bikesched_now())
                                WHEN 'run_now' THEN r.paused_at END,
        requested_at = coalesce(r.requested_at, CASE WHEN action = 'run_now' THEN bikesched_now() END),
        requests = request || r.requests[:15]
    WHERE r.id = recurrence_id AND NOT r.deleted AND request <> ALL (r.requests) RETURNING r.due_at INTO due;
    IF NOT FOUND THEN
        RETURN bikesched_is_recorded(request);  -- by the same call, which ran at the same time
    END IF;
    PERFORM bikesched_record_action(request, who, action, 'recurrence', recurrence_id, '{}');
    IF action = 'delete' THEN
        DELETE FROM bikesched_recurrences r WHERE r.id = recurrence_id AND r.job_id IS NULL;
        UPDATE bikesched_recurrences r
        SET deleted = true, next_at = NULL, requested_at = NULL, count = 0, last_due_at = NULL, last_job_id = NULL
        WHERE r.id = recurrence_id;
    ELSE
        PERFORM bikesched_notify_timer('recurrence', due);
    END IF;
    RETURN true;
END $$;

-- A page of recurrences in order of id, starting at `least_id`.
CREATE OR REPLACE FUNCTION bikesched_describe_recurrences(least_id text, job_name text, page integer)
RETURNS TABLE (info text, rule text, remaining integer) LANGUAGE plpgsql :settings AS $$
BEGIN
    RETURN QUERY
    SELECT json_build_object(
        'id', r.id, 'name', r.name, 'queue', r.queue, 'rule', r.description, 'missed', r.missed, 'paused', r.paused,
        'declared', r.declared_by IS NOT NULL, 'count', r.count, 'limit', r.max_count, 'error', r.error,
        'job_id', r.job_id, 'last_job_id', r.last_job_id, 'upcoming', '{}'::text[],
        'next_at', bikesched_utc(r.next_at), 'last_due_at', bikesched_utc(r.last_due_at),
        'until', bikesched_utc(r.until), 'changed_by', r.changed_by, 'changed_at', bikesched_utc(r.changed_at),
        'paused_by', r.paused_by, 'paused_at', bikesched_utc(r.paused_at),
        'last_state', (
            SELECT ended.state FROM unnest('{succeeded,failed,cancelled,compensation_failed}'::text[]) AS ended (state)
            CROSS JOIN LATERAL (
                SELECT j.created_at FROM bikesched_jobs j
                WHERE hashtextextended(j.recurrence_id, 0) = hashtextextended(r.id, 0) AND j.recurrence_id = r.id
                  AND j.state = ended.state AND r.count > 0 ORDER BY j.created_at DESC LIMIT 1) newest
            ORDER BY newest.created_at DESC LIMIT 1),
        'state', CASE WHEN r.next_at IS NULL THEN 'finished' WHEN r.paused THEN 'paused'
                      WHEN bikesched_is_dormant(r.declared_by) THEN 'dormant' ELSE 'active' END)::text,
        r.rule, r.remaining
    FROM bikesched_recurrences r WHERE r.id >= least_id AND NOT r.deleted AND (job_name IS NULL OR r.name = job_name)
    ORDER BY r.id LIMIT page;
END $$;

-- Where the page that ends just before `later_id` starts, and how many recurrences it has.
CREATE OR REPLACE FUNCTION bikesched_recurrences_before(
    later_id text, job_name text, page integer, OUT least_id text, OUT count bigint
) LANGUAGE plpgsql STABLE :settings AS $$
BEGIN
    SELECT coalesce(min(earlier.id), ''), count(*) INTO least_id, count FROM (
        SELECT r.id FROM bikesched_recurrences r
        WHERE r.id < later_id AND NOT r.deleted AND (job_name IS NULL OR r.name = job_name)
        ORDER BY r.id DESC LIMIT page) earlier;
END $$;
