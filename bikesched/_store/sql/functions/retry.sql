-- Retrying by hand: carrying out the plans of retry_plan.sql.

-- Makes the ended jobs of a plan live again.
CREATE OR REPLACE FUNCTION bikesched_revive(plan bikesched_retry_change[]) RETURNS void LANGUAGE plpgsql :settings AS $$
DECLARE
    blocked uuid[];
    notified_lanes integer;
BEGIN
    DELETE FROM bikesched_retry_afters r WHERE r.job_id = ANY (ARRAY(SELECT p.job_id FROM unnest(plan) p));
    -- A job that goes on is no longer to be deleted.
    DELETE FROM bikesched_deletions d
    WHERE d.job_id = ANY (ARRAY(SELECT p.job_id FROM unnest(plan) p WHERE p.action IN ('resume', 'rewind')));
    PERFORM bikesched_keep_result(c.parent_id, c.id, c.run, c.result)
    FROM bikesched_jobs c WHERE c.id = ANY (ARRAY(SELECT p.job_id FROM unnest(plan) p WHERE p.step IS NULL))
      AND c.parent_id IS NOT NULL AND bikesched_is_worth_a_reference(c.result);
    WITH revived AS (
        UPDATE bikesched_jobs j
        SET changed_in = pg_current_xact_id(),
            ended_at = NULL, crashes = 0, start_by = NULL, run_at = bikesched_now(), result = NULL, compensate = true,
            error = CASE WHEN j.ending = 'failed' OR j.state = 'cancelled' THEN j.error END,
            gate = CASE WHEN j.unique_digest IS NOT NULL THEN 'unique' WHEN j.group_digest IS NOT NULL THEN 'group' END,
            -- Jobs that need no permit go straight to their lane, as writing each row twice would nearly double the
            -- cost.
            state = 'scheduled', lane = CASE WHEN j.unique_digest IS NULL AND j.group_digest IS NULL
                                             THEN bikesched_next_lane(j.name, j.queue, j.priority, j.begun, 0,
                                                                      p.action = 'resume') END,
            new_attempt = p.action = 'resume',
            ending = CASE WHEN p.action = 'resume' THEN NULL
                          WHEN bikesched_awaits_resolving(j.state, j.ending) AND NOT bikesched_is_given_up(j) THEN NULL
                          ELSE coalesce(j.ending, 'cancelled') END,
            ended_by = CASE WHEN p.action <> 'resume' THEN j.ended_by END,
            cancel_reason = CASE WHEN p.action <> 'resume' THEN j.cancel_reason END,
            attempt = CASE WHEN p.action <> 'resume' THEN j.attempt ELSE 1 END
        FROM unnest(plan) p WHERE p.step IS NULL AND j.id = ANY (ARRAY[p.job_id])
        RETURNING j.id, j.lane, j.priority, j.run_at
    )
    SELECT array_agg(id) FILTER (WHERE lane IS NULL),
           (SELECT count(notified) FROM (
                SELECT bikesched_notify_enqueued(lane, max(priority), min(run_at), NULL, NULL) AS notified
                FROM revived WHERE lane IS NOT NULL GROUP BY lane) lanes)
    INTO blocked, notified_lanes FROM revived;
    PERFORM bikesched_enqueue(blocked);
    PERFORM bikesched_hold_again(ARRAY(SELECT p.job_id FROM unnest(plan) p WHERE p.action IN ('resume', 'rewind')));
    PERFORM bikesched_add_to_inbox('unique', ARRAY(
        SELECT j.unique_digest FROM bikesched_jobs j
        WHERE j.id = ANY (blocked) AND j.gate IS NOT DISTINCT FROM 'unique'));
END $$;

-- Changes the steps of the `resumed` jobs as the plan says, and forgets their unwinding.
CREATE OR REPLACE FUNCTION bikesched_reopen_steps(resumed uuid[], plan bikesched_retry_change[])
RETURNS void LANGUAGE plpgsql :settings AS $$
BEGIN
    PERFORM bikesched_note_kept_steps(resumed, plan);
    -- What unwinding or an operator found out about an unknown outcome is in the records that are deleted below.
    -- A caught failure is not reopened now, but if it was undone, a later retry must not use its key again.
    UPDATE bikesched_steps s
    SET unknown_calls = NULL, compensable = s.compensable IS TRUE AND s.state = 'succeeded',
        generation = s.generation + (s.state = 'failed' AND bikesched_was_undone(s.job_id, s.name))::integer
    WHERE s.job_id = ANY (resumed) AND bikesched_unknown_calls(s) IS NOT NULL
      AND NOT EXISTS (SELECT FROM bikesched_unsettled_calls(s));

    WITH reopened AS (
        UPDATE bikesched_steps s
        SET state = 'due', attempts = 0, ended_at = NULL, error = NULL, deadline = NULL, wake_at = NULL, wave = NULL,
            generation = p.generation, first_sequence = p.sequence, seen = CASE WHEN s.kind = 'poll' THEN s.seen END,
            -- A taken event waits here until the replay shows whether its key is the same: see _run/waits/events.py.
            result = CASE WHEN s.state = 'due' THEN s.result WHEN p.action = 'recheck' THEN jsonb_build_array(
                (SELECT event FROM jsonb_array_elements(s.events) event WHERE event->>0 = s.label),
                coalesce(s.result, bikesched_event_payload(s.event_id)))::text END,
            children = CASE WHEN p.action <> 'replace' THEN s.children END,
            -- Under the same key, an attempt that may have had its effect still has to be undone.
            unknown_calls = CASE WHEN NOT p.new_key THEN bikesched_unknown_calls(s) END,
            own_fallback_key = CASE WHEN NOT p.new_key THEN s.own_fallback_key END,
            compensable = CASE WHEN NOT p.new_key AND (s.children IS NOT NULL OR bikesched_unknown_calls(s) IS NOT NULL)
                               THEN s.compensable END
        FROM unnest(plan) p
        WHERE p.action IN ('rerun', 'replace', 'recheck') AND s.job_id = ANY (ARRAY[p.job_id])
          AND s.name BETWEEN p.step AND p.step
        RETURNING s.job_id, s.name, s.topics
    )
    DELETE FROM bikesched_waits w USING reopened s
    WHERE s.topics IS NOT NULL AND w.topic = ANY (s.topics)
      AND w.job_id BETWEEN s.job_id AND s.job_id AND w.step = ANY (ARRAY[s.name]);

    PERFORM bikesched_retract_redone(resumed, plan);

    -- Replaced children stay with their parent, for the record, under a step that nothing waits for.
    UPDATE bikesched_jobs c SET parent_step = 'bikesched:replaced:' || c.parent_step FROM unnest(plan) p
    WHERE p.action = 'replace' AND c.parent_id = ANY (ARRAY[p.job_id]) AND c.parent_step BETWEEN p.step AND p.step;

    -- The failure handler's own record stays, so that its next run can tell that it is not the first.
    UPDATE bikesched_steps s SET name = 'bikesched:earlier-failure-' || s.sequence
    WHERE s.job_id = ANY (resumed) AND s.name = 'bikesched:unwind:on-failure';
    DELETE FROM bikesched_steps s WHERE s.job_id = ANY (resumed)
      AND (starts_with(s.name, 'bikesched:unwind:') OR s.name = 'bikesched:rewind');
    -- A step that had not finished may be on a way that the handler no longer takes, so it does not become the mark.
    PERFORM bikesched_move_marks(array_agg(first.job_id), array_agg(first.step)) FROM (
        SELECT DISTINCT ON (p.job_id) p.job_id, p.step FROM unnest(plan) p
        WHERE p.action IN ('rerun', 'replace', 'recheck') AND p.reason <> 'interrupted'
        ORDER BY p.job_id, p.sequence) first;
    -- Drop any request to cancel the children that was made while the job was failing.
    DELETE FROM bikesched_inbox i WHERE i.kind = 'orphans' AND i.job_id = ANY (resumed);
END $$;

-- Carries out a plan that has no refusal. The caller holds the locks of its jobs.
CREATE OR REPLACE FUNCTION bikesched_apply_retry(plan bikesched_retry_change[], options jsonb)
RETURNS void LANGUAGE plpgsql :settings AS $$
DECLARE
    batch record;
    first bikesched_retry_change := plan[1];
BEGIN
    IF first.action = 'rewind' THEN
        -- Unwinding stops at a point of no return, so one is put before the step. bikesched_finish_rewinds goes on.
        INSERT INTO bikesched_steps (
            job_id, name, kind, state, result, started_at, ended_at, revision, attempts, sequence)
        SELECT s.job_id, 'bikesched:rewind', 'no_return', 'succeeded', options::text, bikesched_now(), bikesched_now(),
               1, 0, min(s.sequence) - 1
        FROM bikesched_steps s
        WHERE s.job_id = first.job_id AND s.name IN (SELECT p.step FROM unnest(plan) p WHERE p.undo_first)
        GROUP BY s.job_id
        ON CONFLICT (job_id, name) DO UPDATE SET result = excluded.result, sequence = excluded.sequence;
        plan := ARRAY[first];
    END IF;
    PERFORM bikesched_revive(plan);
    IF (options->'new_keys')::boolean THEN
        UPDATE bikesched_jobs j SET key_generation = coalesce(j.key_generation, 0) + 1
        WHERE j.id = ANY (ARRAY(SELECT p.job_id FROM unnest(plan) p WHERE p.step IS NULL AND p.action = 'resume'));
    END IF;
    SELECT array_agg(p.job_id) FILTER (WHERE p.action = 'resume' AND has_steps) AS resumed,
           array_agg(p.job_id) FILTER (WHERE p.action <> 'resume') AS unwinding,
           array_agg(p.job_id) FILTER (WHERE p.action = 'resume' AND p.job_id <> p.root) AS children
    INTO batch FROM unnest(plan) p,
    LATERAL (SELECT (SELECT true FROM bikesched_steps s WHERE s.job_id = p.job_id LIMIT 1)) AS recorded (has_steps)
    WHERE p.step IS NULL;

    PERFORM bikesched_keep_attempts(batch.resumed || batch.unwinding);
    IF batch.unwinding IS NOT NULL THEN
        UPDATE bikesched_steps s SET state = 'due', attempts = 0, ended_at = NULL
        WHERE s.job_id = ANY (batch.unwinding) AND s.kind = 'compensation' AND s.state = 'failed';
        DELETE FROM bikesched_steps s WHERE s.job_id = ANY (batch.unwinding) AND s.name = 'bikesched:unwind:children';
    END IF;
    IF batch.resumed IS NOT NULL THEN
        PERFORM bikesched_reopen_steps(batch.resumed, plan);
    END IF;
    IF batch.children IS NOT NULL THEN
        UPDATE bikesched_jobs c SET gate = 'map', lane = NULL
        WHERE c.id = ANY (batch.children) AND (SELECT s.children ? 'parallelism' FROM bikesched_steps s
                                               WHERE s.job_id = c.parent_id AND s.name = c.parent_step);
        PERFORM bikesched_add_to_inbox('child', NULL, array_agg(c.parent_id), array_agg(c.parent_step))
        FROM bikesched_jobs c WHERE c.id = ANY (batch.children);
    END IF;
END $$;

-- Retries those of these jobs that do not refuse. Returns their ids, and the plan with its refusals.
CREATE OR REPLACE FUNCTION bikesched_retry_trees(
    ids uuid[], options jsonb, OUT retried uuid[], OUT plan bikesched_retry_change[]
) LANGUAGE plpgsql :settings AS $$
DECLARE
    allowed uuid[];
BEGIN
    -- Lock the parents that could otherwise take or undo a child's result between the plan and the commit.
    PERFORM FROM bikesched_jobs j WHERE j.id = ANY (ids || ARRAY(
        SELECT c.parent_id FROM bikesched_jobs c
        WHERE c.id = ANY (ids) AND c.parent_id IS NOT NULL AND (options ? 'from_step' OR (
            SELECT s.compensable FROM bikesched_steps s WHERE s.job_id = c.parent_id AND s.name = c.parent_step))))
    ORDER BY j.id FOR NO KEY UPDATE;
    plan := bikesched_plan_retry(ids, options, true);
    allowed := ARRAY(SELECT p.root FROM unnest(plan) p GROUP BY p.root HAVING every(p.action <> 'refuse'));
    retried := bikesched_resume_occurrences(allowed);
    plan := plan || ARRAY(
        SELECT (id, id, NULL, NULL, NULL, 'refuse', 'occurrence', NULL, NULL, NULL)::bikesched_retry_change
        FROM (SELECT unnest(allowed) EXCEPT SELECT unnest(retried)) AS overlapping (id));
    PERFORM bikesched_apply_retry(
        ARRAY(SELECT p FROM unnest(plan) p WHERE (p.root IN (SELECT unnest(retried))) IS TRUE), options);
END $$;

-- Retries many jobs, and returns those that went on. Parents come first, since their plans cover their children.
CREATE OR REPLACE FUNCTION bikesched_retry(ids uuid[], options jsonb DEFAULT '{}')
RETURNS uuid[] LANGUAGE plpgsql :settings AS $$
DECLARE
    retried uuid[] := '{}';
    first uuid[];
    children uuid[];
    done record;
BEGIN
    WHILE cardinality(ids) > 0 LOOP
        children := ARRAY(
            SELECT j.id FROM bikesched_jobs j WHERE j.id = ANY (ids) AND (j.parent_id IN (SELECT unnest(ids))) IS TRUE);
        first := ARRAY(SELECT unnest(ids) EXCEPT SELECT unnest(children));
        IF options ? 'from_step' THEN  -- it is planned for one job at a time
            first := first[:1];
            children := array_remove(ids, first[1]);
        END IF;
        done := bikesched_retry_trees(first, options);
        retried := retried || ARRAY(
            SELECT p.job_id FROM unnest(done.plan) p
            WHERE p.step IS NULL AND (p.root IN (SELECT unnest(done.retried))) IS TRUE
            INTERSECT SELECT unnest(ids));
        ids := ARRAY(SELECT unnest(children) EXCEPT SELECT unnest(retried));
    END LOOP;
    RETURN retried;
END $$;

-- Whether a job is being undone back to a `from_step`, and is then to go on.
CREATE OR REPLACE FUNCTION bikesched_is_rewinding(job uuid) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT (SELECT s.result FROM bikesched_steps s WHERE s.job_id = job AND s.name = 'bikesched:rewind') IS NOT NULL
$$;

-- Takes jobs that were unwound and have just ended. Those that were undone only back to a `from_step` now go on from
-- it, before anyone can see them ended. If one was cancelled meanwhile, the rest of it is undone instead.
CREATE OR REPLACE FUNCTION bikesched_finish_rewinds(ids uuid[]) RETURNS void LANGUAGE plpgsql STRICT :settings AS $$
DECLARE
    rewound record;
    plan bikesched_retry_change[];
BEGIN
    FOR rewound IN
        DELETE FROM bikesched_steps s WHERE s.job_id = ANY (ids) AND s.name = 'bikesched:rewind'
        RETURNING s.job_id AS id, s.result::jsonb || '{"rewound": true}' AS options,
                  (SELECT j.compensate FROM bikesched_jobs j WHERE j.id = s.job_id)
    LOOP
        IF rewound.options IS NOT NULL THEN
            plan := bikesched_plan_retry(ARRAY[rewound.id], rewound.options, true);
        END IF;
        IF rewound.options IS NULL OR EXISTS (SELECT FROM unnest(plan) p WHERE p.action = 'refuse') THEN
            CONTINUE WHEN NOT rewound.compensate;
            plan := ARRAY[(rewound.id, rewound.id, NULL, NULL, NULL, 'unwind', NULL, NULL, NULL, NULL)];
        END IF;
        PERFORM bikesched_apply_retry(plan, rewound.options);
    END LOOP;
END $$;

-- One job's retry, or with `options.resolve` the resolving of a step and then its retry. Returns the plan, and changes
-- nothing if that has a refusal or `call` is NULL, which asks for a preview. A call that is sent again returns only the
-- job's own row. No rows mean that there is no such job.
CREATE OR REPLACE FUNCTION bikesched_retry_job(job uuid, options_json text, call uuid, who text)
RETURNS SETOF bikesched_retry_change LANGUAGE plpgsql :settings AS $$
DECLARE
    options jsonb := options_json;
    resolution jsonb := options->'resolve';
    moment timestamptz := bikesched_now();
    verb text := CASE WHEN resolution IS NULL THEN 'retry' ELSE 'resolve' END;
    note text := coalesce('step ' || (resolution->>'step'), 'from step ' || (options->>'from_step'));
    plan bikesched_retry_change[];
    why text;
BEGIN
    IF call IS NULL THEN
        RETURN QUERY SELECT * FROM unnest(bikesched_plan_retry(ARRAY[job], options, false));
        RETURN;
    END IF;
    -- Give way to any lock on the job's tree. The caller tries again, and holds no connection meanwhile.
    PERFORM set_config('lock_timeout', '20ms', true);
    PERFORM FROM bikesched_jobs j WHERE j.id = job FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    IF EXISTS (SELECT FROM bikesched_actions a WHERE a.job_id = job AND a.call_id = call) THEN
        PERFORM bikesched_await_standby();
        RETURN NEXT (job, job, NULL, NULL, NULL, 'resume', NULL, NULL, NULL, NULL)::bikesched_retry_change;
        RETURN;
    END IF;
    BEGIN
        IF resolution IS NOT NULL THEN
            why := bikesched_resolve_step(
                job, resolution->>'step', resolution->>'result', (resolution->>'undoable')::boolean);
        END IF;
        IF why IS NULL THEN
            plan := (bikesched_retry_trees(ARRAY[job], options)).plan;
        ELSE
            plan := ARRAY[(job, job, resolution->>'step', NULL, NULL, 'refuse', why, NULL, NULL, NULL)];
        END IF;
        IF EXISTS (SELECT FROM unnest(plan) p WHERE p.action = 'refuse') THEN
            RAISE SQLSTATE 'BS001';
        END IF;
        INSERT INTO bikesched_actions VALUES (job, call, bikesched_now(), verb, who, note);
        PERFORM bikesched_record_retried_children(ARRAY[job], call, who, moment),
                bikesched_record_jobs_action(call, who, verb, j.name, '{}', note, 1, ARRAY[job])
        FROM bikesched_jobs j WHERE j.id = job;
    EXCEPTION WHEN SQLSTATE 'BS001' THEN  -- takes back the resolving
    END;
    RETURN QUERY SELECT * FROM unnest(plan);
END $$;
