-- What a retry by hand would change. The preview shows this plan, and retry.sql carries it out.
--
-- A plan has a row with no step for each job that it retries, and a row for each step that it changes:
--   job:   resume (the handler goes on), unwind (the compensations are tried again), rewind (undo, then resume)
--   step:  rerun, replace (with new children), recheck (a taken event), retry_children, keep
--   both:  refuse, which stops the retry of the whole tree
-- _model/retry_plan.py words the reasons. `options` has the keywords of `handle.retry`.

-- The rows of a plan for the steps of jobs whose handlers go on. Their `root` is left NULL.
CREATE OR REPLACE FUNCTION bikesched_plan_steps(ids uuid[], options jsonb)
RETURNS SETOF bikesched_retry_change LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    later text := options->>'later';
    new_keys boolean := coalesce((options->'new_keys')::boolean, false);
    resolved text := options->'resolve'->>'step';
    -- With these reasons, the operator's `later` decides.
    doubts text[] := '{undo_unfinished,done_after_undone,cut_short_after_undone,done_after_failure}';
BEGIN
    RETURN QUERY
    WITH placed AS (
        SELECT f.*, f.kind IN ('step', 'transaction', 'poll') AS calls_function,
               f.kind IN ('call', 'spawn', 'map') AS starts_children,
               f.completed
                   AND f.kind IN ('step', 'transaction', 'poll', 'call', 'spawn', 'map', 'send', 'publish') AS did_work,
               f.cut_short AND f.name IS DISTINCT FROM resolved AS may_have_worked,
               f.sequence > min(f.sequence) FILTER (WHERE f.undone OR f.undo_unfinished AND later = 'redo') OVER job
                   AS after_undone,
               f.follows_failure AND f.sequence > min(f.sequence) FILTER (WHERE f.raised) OVER job AS after_failure,
               f.sequence >= min(f.sequence) FILTER (WHERE f.name = options->>'from_step') OVER job AS chosen,
               -- The outcome of a spawned child is recorded in the waits for its result.
               bool_or(f.handled AND (f.kind <> 'children' OR f.state = 'failed')) OVER family AS failure_handled,
               bool_or(f.ended_it OR f.state IN ('waiting', 'due')) OVER family AS awaited
        FROM bikesched_retry_facts(ids) f
        WINDOW job AS (PARTITION BY f.job_id), family AS (PARTITION BY f.job_id, f.owner)
    ), explained AS (
        SELECT p.*, CASE
            -- Undoing back to the step leaves out the children that were cancelled with compensate=False.
            WHEN p.chosen AND p.unsuccessful AND later IS DISTINCT FROM 'redo' AND EXISTS (
                SELECT FROM bikesched_jobs c
                WHERE c.parent_id = p.job_id AND c.parent_step = p.name AND NOT c.compensate
            ) AND bikesched_children_left_effects(p.job_id, p.name) THEN 'child_not_undone'
            WHEN p.chosen THEN 'from_step'
            WHEN p.undone AND p.unsuccessful AND later IS DISTINCT FROM 'redo'
                 AND bikesched_children_left_effects(p.job_id, p.name) THEN 'partly_undone'
            WHEN p.undone THEN 'undone'
            WHEN p.undo_unfinished THEN 'undo_unfinished'
            WHEN p.after_undone AND p.completed AND p.kind IN ('event', 'any_event', 'receive') THEN 'taken_after_undone'
            WHEN p.after_undone AND p.kind = 'emit' THEN 'after_undone'
            WHEN p.after_undone AND p.did_work THEN 'done_after_undone'
            WHEN p.after_undone AND p.may_have_worked AND NOT p.handled THEN 'cut_short_after_undone'
            WHEN p.after_failure AND (p.did_work OR p.may_have_worked
                                      OR p.unsuccessful AND bikesched_children_left_effects(p.job_id, p.name))
                THEN 'done_after_failure'
            -- A caught timeout waits again only if the job gave up there. One that it went on from stays.
            WHEN p.after_undone AND p.state = 'timed_out' AND p.handled
                 AND p.kind IN ('event', 'any_event', 'receive', 'poll')
                 AND bool_or(p.ended_it OR p.state IN ('waiting', 'due', 'timed_out')
                             OR (p.did_work OR p.may_have_worked OR p.unsuccessful) AND NOT p.undone
                                AND later IS DISTINCT FROM 'redo') OVER later_steps IS NOT TRUE THEN 'after_undone'
            WHEN p.failure_handled AND NOT p.awaited OR p.handled THEN NULL
            WHEN p.after_undone AND p.unsuccessful THEN CASE
                WHEN bikesched_children_left_effects(p.job_id, p.name) THEN 'done_after_undone' ELSE 'after_undone' END
            WHEN p.ended_it THEN 'ended_it'
            WHEN p.after_undone AND p.state = 'waiting' AND NOT p.has_error THEN 'after_undone'
            WHEN p.state = 'waiting' AND p.has_error OR p.state = 'due' AND p.calls_function AND NOT p.has_error
                THEN 'interrupted'
            WHEN p.unsuccessful AND (p.awaited OR p.kind = 'spawn' AND EXISTS (
                SELECT FROM bikesched_jobs c
                WHERE c.parent_id = p.job_id AND c.parent_step = p.name AND c.detached IS NOT TRUE)) THEN 'interrupted'
            END AS reason
        FROM placed p
        WINDOW later_steps AS (
            PARTITION BY p.job_id ORDER BY p.sequence DESC ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
    ), decided AS (
        SELECT e.*, CASE
            WHEN e.reason IS NULL THEN NULL
            WHEN e.kind = 'no_return' OR e.reason IN ('partly_undone', 'child_not_undone') THEN 'refuse'
            WHEN e.reason = ANY (doubts) AND later IS NULL THEN 'refuse'
            -- Work that is kept and had not finished goes on, with its old key or children.
            WHEN e.reason = ANY (doubts) AND later = 'keep' AND NOT (
                e.ended_it OR e.unsuccessful AND e.awaited OR e.calls_function AND e.state = 'waiting') THEN 'keep'
            WHEN e.kind IN ('event', 'any_event', 'receive') AND e.completed THEN 'recheck'
            WHEN e.unknown AND e.chosen IS NOT TRUE AND (new_keys OR e.reason = ANY (doubts) AND later = 'redo')
                THEN 'refuse'
            WHEN NOT e.starts_children THEN 'rerun'
            WHEN e.reason IN ('from_step', 'undone', 'after_undone')
              OR e.reason = ANY (doubts) AND later = 'redo'
                THEN 'replace'
            WHEN e.kind = 'spawn' THEN 'retry_children'
            ELSE 'rerun' END AS action
        FROM explained e
    ), followed AS (
        SELECT d.*, d.kind = 'children' AND (d.state = 'waiting' AND bool_or(d.action = 'retry_children') OVER family
                                             OR bool_or(d.action = 'replace') OVER family) AS follows_child,
               d.calls_function AND (new_keys OR d.reason IN ('from_step', 'undone')
                                     OR d.reason = ANY (doubts) AND later = 'redo')
                   OR d.action = 'replace' AS new_key
        FROM decided d WINDOW family AS (PARTITION BY d.job_id, d.owner)
    )
    SELECT NULL::uuid, f.job_id, f.name, f.kind, f.sequence, coalesce(f.action, 'rerun'),
           CASE WHEN f.kind = 'no_return' THEN 'no_return'
                WHEN f.action = 'refuse' AND f.unknown AND (new_keys OR later = 'redo') THEN 'unknown_outcome'
                WHEN f.action = 'refuse' AND f.name = resolved AND f.reason = 'done_after_undone'
                    THEN 'resolved_after_undone'
                ELSE coalesce(f.reason, 'interrupted') END,
           f.generation + ((f.new_key AND f.action IN ('rerun', 'replace')) IS TRUE)::integer,
           (f.new_key AND f.action IN ('rerun', 'replace')) IS TRUE, (f.chosen AND f.to_undo) IS TRUE
    FROM followed f WHERE f.action IS NOT NULL OR f.follows_child;
END $$;

-- Why a child may not be retried apart from its parent, or NULL. `succeeded` is whether the child has.
CREATE OR REPLACE FUNCTION bikesched_why_not_alone(parent uuid, step text, succeeded boolean, options jsonb)
RETURNS text LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    started record;
    above record;
BEGIN
    IF starts_with(step, 'bikesched:replaced:') THEN
        RETURN 'replaced';
    END IF;
    SELECT s.compensable, s.sequence, s.first_sequence INTO started
    FROM bikesched_steps s WHERE s.job_id = parent AND s.name = step;
    SELECT j.ending, j.parent_id, j.parent_step INTO above FROM bikesched_jobs j WHERE j.id = parent;
    -- The parent undoes its children once. A result that came after that would stand, and yet count as undone.
    IF started.compensable AND above.ending IS NOT NULL AND NOT starts_with(step, 'bikesched:unwind:') AND NOT EXISTS (
        SELECT FROM bikesched_steps s
        WHERE s.job_id = parent AND s.kind = 'no_return' AND s.sequence > started.sequence
    ) THEN
        RETURN 'parent_ended';
    END IF;
    IF succeeded AND (started.compensable OR options->>'later' IS DISTINCT FROM 'keep') AND EXISTS (
        SELECT FROM bikesched_steps s WHERE s.job_id = parent AND s.children->>'step' = step AND s.state = 'succeeded'
    ) THEN
        RETURN CASE WHEN started.compensable THEN 'result_to_undo' ELSE 'result_taken' END;
    END IF;
    IF options->>'later' IS DISTINCT FROM 'keep' AND NOT starts_with(step, 'bikesched:unwind:') AND EXISTS (
        SELECT FROM bikesched_steps undo CROSS JOIN LATERAL (
            SELECT coalesce(s.first_sequence, s.sequence) AS sequence FROM bikesched_steps s
            WHERE s.job_id = parent AND s.name = substr(undo.name, length('bikesched:unwind:undo:') + 1) OFFSET 0) s
        WHERE undo.job_id = parent AND undo.name BETWEEN 'bikesched:unwind:undo:' AND 'bikesched:unwind:undo;'
          AND s.sequence < coalesce(started.first_sequence, started.sequence)
    ) THEN
        RETURN 'parent_undone';
    END IF;
    IF options ? 'by_filter' AND EXISTS (
        SELECT FROM bikesched_steps s
        WHERE s.job_id = parent AND s.name = ANY (ARRAY[step, 'bikesched:result-1:' || step])
          AND s.state IN ('failed', 'timed_out') AND s.name <> ALL (bikesched_ending_steps(parent))
    ) THEN
        RETURN 'handled_by_parent';
    END IF;
    -- The child does part of its parent's work, so what forbids retrying the parent alone forbids this too.
    IF above.ending IS NOT NULL AND above.parent_id IS NOT NULL AND NOT starts_with(step, 'bikesched:unwind:') THEN
        RETURN bikesched_why_not_alone(above.parent_id, above.parent_step, false, options);
    END IF;
    RETURN NULL;
END $$;

-- Why a job itself cannot be retried with these options, or NULL.
CREATE OR REPLACE FUNCTION bikesched_why_not_retried(j bikesched_jobs, options jsonb)
RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN j.ended_at IS NULL THEN 'live'
        WHEN j.state = 'succeeded' AND NOT options ? 'from_step' THEN 'succeeded'
        WHEN j.state = 'compensation_failed' AND options ?| '{from_step,new_keys}' THEN 'not_undone'
        WHEN options ? 'from_step' AND (SELECT true FROM bikesched_steps s
                                        WHERE s.job_id = j.id AND s.name = options->>'from_step') IS NULL
            THEN 'no_such_step'
        WHEN options ? 'from_step' AND bikesched_has_children(j.id, NULL, '{live,held}') THEN 'live_children'
        WHEN j.recurrence_id IS NOT NULL AND (
            SELECT (SELECT other.ended_at IS NULL FROM bikesched_jobs other WHERE other.id = r.job_id)
            FROM bikesched_recurrences r WHERE r.id = j.recurrence_id) THEN 'occurrence'
        WHEN j.parent_id IS NOT NULL AND j.state <> 'compensation_failed' AND NOT options ? 'rewound'
            THEN bikesched_why_not_alone(j.parent_id, j.parent_step, j.state = 'succeeded', options) END
$$;

-- Plans the retry of these jobs and, a level at a time, of their children. `locking` locks the children.
CREATE OR REPLACE FUNCTION bikesched_plan_retry(ids uuid[], options jsonb, locking boolean)
RETURNS bikesched_retry_change[] LANGUAGE plpgsql :settings AS $$
DECLARE
    plan bikesched_retry_change[];
    jobs bikesched_retry_change[];
    steps bikesched_retry_change[];
    children uuid[];
    roots uuid[];
BEGIN
    jobs := ARRAY(
        SELECT (j.id, j.id, NULL, NULL, NULL,
                CASE WHEN why IS NOT NULL THEN 'refuse'
                     WHEN j.state = 'compensation_failed' THEN 'unwind' ELSE 'resume' END,
                why, NULL, NULL, NULL)::bikesched_retry_change
        FROM bikesched_jobs j, LATERAL (SELECT bikesched_why_not_retried(j, options) OFFSET 0) AS refusal (why)
        WHERE j.id = ANY (ids));
    LOOP
        steps := ARRAY(
            SELECT (j.root, s.job_id, s.step, s.kind, s.sequence, s.action, s.reason, s.generation, s.new_key,
                    s.undo_first)::bikesched_retry_change
            FROM bikesched_plan_steps(ARRAY(
                SELECT j.job_id FROM unnest(jobs) j WHERE j.action = 'resume'
                AND (SELECT true FROM bikesched_steps s WHERE s.job_id = j.job_id LIMIT 1)), options) s
            JOIN unnest(jobs) j ON j.job_id = s.job_id);
        IF NOT options ? 'rewound' AND EXISTS (SELECT FROM unnest(steps) s WHERE s.undo_first) THEN
            jobs[1].action := 'rewind';  -- `from_step` is given for one job at a time
        END IF;
        plan := plan || jobs || steps;
        SELECT array_agg(c.id), array_agg(c.root) INTO children, roots FROM (
            SELECT c.id, s.root FROM unnest(steps) s CROSS JOIN LATERAL (
                SELECT c.id FROM bikesched_jobs c WHERE c.parent_id = s.job_id AND c.parent_step = s.step
                AND bikesched_child_status(c.state, c.gate, c.detached) = 'unsuccessful' OFFSET 0) c
            WHERE s.kind IN ('call', 'spawn', 'map') AND s.action IN ('rerun', 'retry_children')
            UNION ALL
            SELECT c.id, j.root FROM unnest(jobs) j CROSS JOIN LATERAL (
                SELECT c.id FROM bikesched_jobs c WHERE c.parent_id = j.job_id AND c.detached IS NOT TRUE
                AND bikesched_child_status(c.state, c.gate, c.detached) = 'unsuccessful'
                AND c.state || '' = 'compensation_failed'
                AND NOT starts_with(c.parent_step, 'bikesched:unwind:') OFFSET 0) c
            WHERE j.action = 'unwind') c;
        EXIT WHEN children IS NULL;
        IF locking THEN
            PERFORM FROM bikesched_jobs c WHERE c.id = ANY (children) ORDER BY c.id FOR NO KEY UPDATE;
        END IF;
        jobs := ARRAY(
            SELECT (given.root, c.id, NULL, NULL, NULL,
                    CASE c.state WHEN 'compensation_failed' THEN 'unwind' ELSE 'resume' END,
                    NULL, NULL, NULL, NULL)::bikesched_retry_change
            FROM unnest(children, roots) AS given (id, root) JOIN bikesched_jobs c ON c.id = ANY (ARRAY[given.id])
            WHERE c.ended_at IS NOT NULL AND c.state <> 'succeeded');
        options := options - 'from_step' - 'resolve';
    END LOOP;
    RETURN coalesce(plan, '{}') || bikesched_mailbox_refusals(plan);
END $$;
