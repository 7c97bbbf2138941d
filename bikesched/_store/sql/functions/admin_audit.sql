-- The audit list: who did what, and when.

-- Records an action. Returns false if a call with that id is recorded already.
CREATE OR REPLACE FUNCTION bikesched_record_action(
    call uuid, who text, verb text, acted_on text, named text, details text, why text DEFAULT NULL,
    changed bigint DEFAULT 1, jobs uuid[] DEFAULT '{}'
) RETURNS boolean LANGUAGE plpgsql :settings AS $$
BEGIN
    INSERT INTO bikesched_audit
    VALUES (call, bikesched_now(), who, verb, acted_on, named, jsonb_strip_nulls(details::jsonb), why, changed, jobs)
    ON CONFLICT (id) DO NOTHING;
    RETURN FOUND;
END $$;

-- Adds a batch to the entry of an action on jobs. Returns how many jobs that call has changed so far.
CREATE OR REPLACE FUNCTION bikesched_record_jobs_action(
    call uuid, who text, verb text, job_name text, details text, why text, changed bigint, jobs uuid[]
) RETURNS bigint LANGUAGE plpgsql :settings AS $$
BEGIN
    IF (changed > 0 OR jobs <> '{}')
       AND NOT bikesched_record_action(call, who, verb, 'jobs', job_name, details, why, changed, jobs[:100])
    THEN
        UPDATE bikesched_audit a
        SET count = a.count + changed, subject = CASE WHEN jobs = '{}' OR a.subject = job_name THEN a.subject END,
            job_ids = (a.job_ids || ARRAY(SELECT unnest(jobs) EXCEPT SELECT unnest(a.job_ids)))[:100]
        WHERE a.id = call;
    END IF;
    RETURN coalesce((SELECT a.count FROM bikesched_audit a WHERE a.id = call), 0);
END $$;

CREATE OR REPLACE FUNCTION bikesched_is_recorded(call uuid) RETURNS boolean LANGUAGE plpgsql STABLE :settings AS $$
BEGIN
    RETURN EXISTS (SELECT FROM bikesched_audit a WHERE a.id = call);
END $$;

-- Pauses a queue until that moment, for that many seconds, or with neither until it is resumed; or resumes it.
CREATE OR REPLACE FUNCTION bikesched_control_queue(
    call uuid, who text, verb text, queue_name text, moment timestamptz, seconds double precision, why text
) RETURNS void LANGUAGE plpgsql :settings AS $$
DECLARE
    ends_at timestamptz := coalesce(moment, bikesched_after(bikesched_now(), seconds));
BEGIN
    IF NOT bikesched_record_action(
        call, who, verb, 'queue', queue_name, json_build_object('until', bikesched_utc(ends_at))::text, why
    ) THEN
        RETURN;
    ELSIF verb = 'resume' THEN
        PERFORM bikesched_resume_queue(queue_name);
    ELSE
        PERFORM bikesched_pause_queue(queue_name, ends_at, NULL);
        UPDATE bikesched_paused_queues q SET paused_by = who, paused_at = bikesched_now() WHERE q.queue = queue_name;
    END IF;
END $$;

-- Up to `wanted` entries after the cursor, in the order asked for. The query is planned for each call, so that it uses
-- the index of the filter that is given.
CREATE OR REPLACE FUNCTION bikesched_list_audit(
    of_kind text, of_subject text, of_actor text, job uuid,
    newest_first boolean, wanted integer, past_time timestamptz, past_id uuid
) RETURNS SETOF bikesched_audit LANGUAGE plpgsql STABLE :settings AS $$
BEGIN
    RETURN QUERY EXECUTE format($query$
        SELECT * FROM bikesched_audit a
        WHERE ($1 IS NULL OR a.kind = $1) AND ($2 IS NULL OR a.subject = $2) AND ($3 IS NULL OR a.actor = $3)
          AND ($4 IS NULL OR a.kind = 'jobs' AND ($4 = ANY (a.job_ids) OR a.id = ANY ($8)))
          AND ($6 IS NULL OR a.at %1$s= $6 AND (a.at, a.id) %1$s ($6, $7))
        ORDER BY a.at %2$s, a.id %2$s LIMIT $5
        $query$, CASE WHEN newest_first THEN '<' ELSE '>' END, CASE WHEN newest_first THEN 'DESC' END)
    USING of_kind, of_subject, of_actor, job, wanted, past_time, past_id,
          ARRAY(SELECT a.call_id FROM bikesched_actions a WHERE a.job_id = job);
END $$;
