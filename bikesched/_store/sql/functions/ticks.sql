-- Ticks: turning due recurrences into jobs (occurrences). Rules are evaluated in Python, so a node reads the rows that
-- are due, computes a plan for each, and stores it only if the row's revision has not changed. Nothing here waits for a
-- row's lock, since a caller's open transaction may hold it.

-- The recurrences that a node may tick. `declared` has the ids that its handlers declare, and `skipped` the revisions
-- whose rules it cannot read.
CREATE OR REPLACE FUNCTION bikesched_tickable(declared text[], skipped uuid[]) RETURNS SETOF bikesched_recurrences
LANGUAGE sql STABLE AS $$
    SELECT * FROM bikesched_recurrences r
    WHERE r.due_at IS NOT NULL AND r.revision NOT IN (SELECT unnest(skipped))
      AND (r.declared_by IS NULL OR r.requested_at IS NOT NULL OR r.id = ANY (declared))
$$;

-- The seconds until the node's next recurrence is due.
CREATE OR REPLACE FUNCTION bikesched_next_tick(declared text[], skipped uuid[])
RETURNS double precision LANGUAGE plpgsql :settings AS $$
BEGIN
    RETURN bikesched_seconds(bikesched_now(), bikesched_first_tick(declared, skipped));
END $$;

-- When any node will next start an occurrence, as far as is known now.
CREATE OR REPLACE FUNCTION bikesched_next_recurrence() RETURNS timestamptz LANGUAGE plpgsql :settings AS $$
BEGIN
    RETURN (
        SELECT r.due_at FROM bikesched_recurrences r
        WHERE r.due_at IS NOT NULL
          AND (r.requested_at IS NOT NULL OR r.error IS NULL AND NOT bikesched_is_dormant(r.declared_by))
        ORDER BY r.due_at LIMIT 1);
END $$;

-- A batch of the recurrences that are due and not locked. An extra last row has only the current time, whether any
-- recurrence is due (locked or not), and the seconds until the next one that is not due yet.
CREATE OR REPLACE FUNCTION bikesched_due_recurrences(declared text[], skipped uuid[]) RETURNS TABLE (
    id text, revision uuid, rule text, missed text, next_at timestamptz, until timestamptz, requested_at timestamptz,
    weight integer, moment timestamptz, any_due boolean, next_in double precision
) LANGUAGE plpgsql :settings AS $$
DECLARE
    first timestamptz := bikesched_first_tick(declared, skipped);
BEGIN
    PERFORM set_config('synchronous_commit', 'off', true);  -- locks and a bookmark are all that it writes
    moment := bikesched_now();
    RETURN QUERY
    SELECT r.id COLLATE "default", r.revision, r.rule, r.missed, r.next_at, r.until, r.requested_at,
           octet_length(r.payload), NULL::timestamptz, NULL::boolean, NULL::double precision
    FROM (SELECT t.id FROM bikesched_tickable(declared, skipped) t
          WHERE t.due_at BETWEEN first AND moment ORDER BY t.due_at) due
    CROSS JOIN bikesched_recurrence_row(due.id) location
    CROSS JOIN LATERAL (
        SELECT * FROM bikesched_recurrences r WHERE r.ctid = location AND r.job_id IS NULL FOR NO KEY UPDATE SKIP LOCKED) r
    WHERE r.due_at <= moment LIMIT 1000;
    any_due := coalesce(first <= moment, false);
    next_in := bikesched_seconds(bikesched_now(), (
        SELECT t.due_at FROM bikesched_tickable(declared, skipped) t WHERE t.due_at > moment ORDER BY t.due_at LIMIT 1));
    RETURN NEXT;
END $$;

-- Stores plans: an occurrence for each time in `run_fors` that is not NULL, and the next times. A requested occurrence
-- is an extra, and leaves the rest as it was. Returns a row for each plan that counted, with its job if it has one.
CREATE OR REPLACE FUNCTION bikesched_tick(
    keep_history double precision, ids text[], revisions uuid[], run_fors timestamptz[], next_ats timestamptz[],
    job_ids uuid[]
) RETURNS TABLE (job_id uuid, name text, queue text) LANGUAGE plpgsql :settings AS $$
DECLARE
    new_jobs record;
BEGIN
    WITH plan AS MATERIALIZED (
        SELECT given.*, location, locked_row.last_due_at AS previous, CASE WHEN run_for IS NOT NULL THEN given.new_id END AS job,
               locked_row.remaining - (run_for IS NOT NULL AND locked_row.requested_at IS NULL)::integer AS remaining
        FROM unnest(ids, revisions, run_fors, next_ats, job_ids) AS given (id, revision, run_for, next_at, new_id)
        CROSS JOIN bikesched_recurrence_row(given.id) location
        CROSS JOIN LATERAL (
            SELECT r.last_due_at, r.remaining, r.requested_at FROM bikesched_recurrences r
            WHERE r.ctid = location AND r.revision = given.revision FOR NO KEY UPDATE SKIP LOCKED) locked_row
    ), advanced AS (
        UPDATE bikesched_recurrences r
        SET revision = gen_random_uuid(), requested_at = NULL, remaining = plan.remaining,
            next_at = CASE WHEN plan.remaining = 0 THEN NULL ELSE plan.next_at END,
            job_id = plan.job, last_job_id = coalesce(plan.job, r.last_job_id),
            last_due_at = coalesce(plan.run_for, r.last_due_at), count = r.count + (plan.job IS NOT NULL)::integer,
            error = CASE WHEN r.requested_at IS NOT NULL THEN r.error END
        FROM plan WHERE r.ctid = plan.location
        RETURNING r.*, json_build_object('number', r.count, 'due_at', bikesched_utc(r.last_due_at),
                                         'previous_due_at', bikesched_utc(plan.previous))::text AS occurrence
    )
    SELECT array_agg(a.job_id) AS ids, array_agg(a.payload) AS payloads, array_agg(a.name::text) AS names,
           array_agg(a.queue) AS queues, array_agg(a.priority) AS priorities, array_agg(a.last_due_at) AS ats,
           array_agg(a.attempts) AS attempts, array_agg(a.run_timeout) AS run_timeouts, array_agg(a.reference) AS refs,
           array_agg(a.group_key) AS groups, array_agg(a.start_within) AS start_withins,
           array_agg(a.metadata) AS metadatas, array_agg(a.id::text) AS recurrence_ids,
           array_agg(a.occurrence) AS occurrences,
           (SELECT count(*) FROM advanced) - count(*) AS without_job, (SELECT min(due_at) FROM advanced) AS earliest
    INTO new_jobs FROM advanced a WHERE a.job_id IS NOT NULL;
    IF new_jobs.ids IS NOT NULL THEN
        PERFORM bikesched_insert_jobs(
            true, false, keep_history, new_jobs.ids, new_jobs.payloads, new_jobs.names COLLATE "default",
            queues => new_jobs.queues,
            priorities => new_jobs.priorities, ats => new_jobs.ats, attempts => new_jobs.attempts,
            run_timeouts => new_jobs.run_timeouts, refs => new_jobs.refs, groups => new_jobs.groups,
            start_withins => new_jobs.start_withins, metadatas => new_jobs.metadatas,
            recurrence_ids => new_jobs.recurrence_ids COLLATE "default", occurrences => new_jobs.occurrences);
    END IF;
    PERFORM bikesched_notify_timer('recurrence', new_jobs.earliest);
    RETURN QUERY
    SELECT j.id, j.name COLLATE "default", j.queue COLLATE "default"
    FROM bikesched_jobs j WHERE j.id = ANY (new_jobs.ids)
    UNION ALL SELECT NULL, NULL, NULL FROM generate_series(1, new_jobs.without_job);
END $$;

-- Stores the errors that a node met in evaluating these recurrences' rules.
CREATE OR REPLACE FUNCTION bikesched_report_recurrences(ids text[], revisions uuid[], errors text[])
RETURNS void LANGUAGE plpgsql :settings AS $$
BEGIN
    UPDATE bikesched_recurrences r SET error = given.error
    FROM unnest(ids, revisions, errors) AS given (id, revision, error) CROSS JOIN LATERAL (
        SELECT FROM bikesched_recurrences r
        WHERE r.id = given.id AND r.revision = given.revision FOR NO KEY UPDATE SKIP LOCKED) locked_row
    WHERE r.id = ANY (ARRAY[given.id]);
END $$;

-- Frees recurrences whose occurrence has ended. Those that are locked go back into the inbox, and it returns false.
CREATE OR REPLACE FUNCTION bikesched_end_occurrences(recurrence_ids text[], job_ids uuid[])
RETURNS boolean LANGUAGE plpgsql :settings AS $$
DECLARE
    moment timestamptz := bikesched_now();
    locked text[];
    locations tid[];
    deleted_ids text[];
    earliest timestamptz;
BEGIN
    SELECT array_agg(r.id), array_agg(r.ctid), array_agg(r.id) FILTER (WHERE r.deleted)
    INTO locked, locations, deleted_ids FROM (
        SELECT r.id, r.ctid, r.deleted FROM bikesched_recurrences r
        WHERE r.ctid = ANY (ARRAY(SELECT location FROM unnest(recurrence_ids) id, bikesched_recurrence_row(id) location))
        FOR NO KEY UPDATE SKIP LOCKED) r;
    -- A statement of its own, so that it sees a job that was retried just before the lock was taken.
    WITH freed AS (
        UPDATE bikesched_recurrences r
        SET revision = gen_random_uuid(), job_id = NULL, next_at = CASE
            WHEN r.delay IS NULL OR r.next_at IS NULL THEN r.next_at
            ELSE bikesched_null_if_after(greatest(r.next_at, bikesched_after(coalesce(
                (SELECT j.ended_at FROM bikesched_jobs j WHERE j.id = r.job_id), moment), r.delay)), r.until) END
        WHERE r.ctid = ANY (locations) AND r.job_id IS NOT NULL
          AND (SELECT j.ended_at IS NULL FROM bikesched_jobs j WHERE j.id = r.job_id) IS NOT TRUE
        RETURNING r.due_at
    )
    SELECT min(due_at) INTO earliest FROM freed;
    DELETE FROM bikesched_recurrences r WHERE r.id = ANY (deleted_ids) AND r.job_id IS NULL;
    PERFORM bikesched_notify_timer('recurrence', earliest);
    INSERT INTO bikesched_inbox (kind, job_id, name, put_off)
    SELECT 'occurrence', given.job_id, given.id, true FROM unnest(recurrence_ids, job_ids) AS given (id, job_id)
    WHERE given.id NOT IN (SELECT unnest(locked))
      AND (SELECT r.job_id FROM bikesched_recurrences r WHERE r.id = given.id) = given.job_id;
    RETURN NOT FOUND;
END $$;

-- Of these locked jobs that are about to be retried, returns those that may be. An occurrence may not while its
-- recurrence has another live one.
CREATE OR REPLACE FUNCTION bikesched_resume_occurrences(ids uuid[]) RETURNS uuid[] LANGUAGE plpgsql :settings AS $$
DECLARE
    occurrences uuid[];
    owners text[];
    resumed uuid[];
BEGIN
    SELECT array_agg(j.id), array_agg(j.recurrence_id) INTO occurrences, owners
    FROM bikesched_jobs j JOIN bikesched_recurrences r ON r.id = ANY (ARRAY[j.recurrence_id]) WHERE j.id = ANY (ids);
    IF occurrences IS NULL THEN
        RETURN ids;
    END IF;
    -- Fail instead of waiting for a lock. The caller then tries again, and holds no connection or job meanwhile.
    PERFORM FROM bikesched_recurrences r WHERE r.id = ANY (owners) FOR NO KEY UPDATE NOWAIT;
    WITH taken AS (
        UPDATE bikesched_recurrences r SET revision = gen_random_uuid(), job_id = newest.job_id
        FROM (SELECT DISTINCT ON (id) * FROM unnest(owners, occurrences) AS given (id, job_id)
              ORDER BY id, job_id DESC) newest
        WHERE r.id = ANY (ARRAY[newest.id])
          AND (SELECT j.ended_at IS NULL FROM bikesched_jobs j WHERE j.id = r.job_id) IS NOT TRUE
        RETURNING r.job_id
    )
    SELECT array_agg(job_id) INTO resumed FROM taken;
    RETURN ARRAY(SELECT unnest(ids) EXCEPT SELECT unnest(occurrences) UNION ALL SELECT unnest(resumed));
END $$;
