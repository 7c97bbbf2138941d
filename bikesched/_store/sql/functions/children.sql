-- Parents and their children.

-- Whether a job has a child with one of these statuses, from that step or, with NULL, from any step. It does one index
-- lookup for each status, since with `= ANY` the planner may read and test every child. STABLE gives all lookups one
-- snapshot, so that a child whose status changes between them is not missed.
CREATE OR REPLACE FUNCTION bikesched_has_children(parent uuid, step text, statuses text[])
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
DECLARE
    status text;
BEGIN
    FOREACH status IN ARRAY statuses LOOP
        IF step IS NULL THEN
            PERFORM FROM bikesched_jobs c
            WHERE c.parent_id = parent AND bikesched_child_status(c.state, c.gate, c.detached) = status LIMIT 1;
        ELSE
            -- Last first, because the dead index entries of the children that have moved on are at the start.
            PERFORM FROM bikesched_children(parent, step, status) c ORDER BY c.changed_in DESC, c.position DESC LIMIT 1;
        END IF;
        IF FOUND THEN
            RETURN true;
        END IF;
    END LOOP;
    RETURN false;
END $$;

-- Detects a deadlock: the job has a child that waits for a permit of the job's own group, and every permit of that
-- group is held by a job that waits for a child in the same group.
CREATE OR REPLACE FUNCTION bikesched_blocks_own_child(parent uuid, step text)
RETURNS boolean LANGUAGE plpgsql :settings AS $$
DECLARE
    own_group bytea;
    permits integer;
BEGIN
    SELECT j.group_digest, (SELECT h.group_concurrency FROM bikesched_handlers h WHERE h.name = j.name)
    INTO own_group, permits
    FROM bikesched_jobs j WHERE j.id = parent AND j.group_digest IS NOT NULL;
    IF permits IS NULL OR NOT EXISTS (
        SELECT FROM bikesched_jobs c WHERE c.parent_id = parent AND c.parent_step = step
        AND bikesched_child_status(c.state, c.gate, c.detached) IN ('live', 'detached')
        AND (c.gate, c.group_digest) IS NOT DISTINCT FROM ('group', own_group)
    ) THEN
        RETURN false;
    END IF;
    RETURN permits <= (
        SELECT count(*) FROM bikesched_jobs holder
        WHERE holder.group_digest = own_group AND holder.ended_at IS NULL AND holder.gate IS NULL
          AND (holder.id = parent OR holder.awaiting IS NOT NULL AND (
              SELECT true FROM bikesched_steps s, bikesched_jobs c
              WHERE s.job_id = holder.id AND s.name = ANY (holder.awaiting) AND s.state = 'waiting'
                AND c.parent_id = holder.id AND c.parent_step = s.children->>'step'
                AND c.state IN ('scheduled', 'waiting') AND c.group_digest IS NOT DISTINCT FROM own_group LIMIT 1)));
END $$;

-- Whether the other job waits for this one with no timeout, as its parent or through parents that do the same.
CREATE OR REPLACE FUNCTION bikesched_is_awaited_by(job uuid, other uuid)
RETURNS boolean LANGUAGE plpgsql STABLE :settings AS $$
BEGIN
    LOOP
        SELECT c.parent_id INTO job FROM bikesched_jobs c, bikesched_jobs p, bikesched_steps s
        WHERE c.id = job AND p.id = c.parent_id AND s.job_id = p.id AND s.name = ANY (p.awaiting)
          AND s.state = 'waiting' AND s.deadline IS NULL AND s.children->>'step' = c.parent_step LIMIT 1;
        IF job IS NULL OR job = other THEN
            RETURN job IS NOT NULL;
        END IF;
    END LOOP;
END $$;

-- Whether a job's handler has returned, and only its leftovers could not be undone. It succeeds once they are.
CREATE OR REPLACE FUNCTION bikesched_awaits_resolving(state text, ending text)
RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT state || '' = 'compensation_failed' AND ending IS NULL  -- the concatenation avoids the index of states
$$;

-- Whether the step has an unsuccessful child that awaits resolving or, with false, one that does not.
CREATE OR REPLACE FUNCTION bikesched_has_unsuccessful_child(parent uuid, step text, awaits_resolving boolean)
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM bikesched_jobs c
        WHERE c.parent_id = parent AND c.parent_step = step
          AND bikesched_child_status(c.state, c.gate, c.detached) = 'unsuccessful'
          AND bikesched_awaits_resolving(c.state, c.ending) = awaits_resolving);
END $$;

-- Whether the job is a child that its parent would have cancelled by now, had it been live.
CREATE OR REPLACE FUNCTION bikesched_is_given_up(child bikesched_jobs) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT child.detached IS NOT TRUE AND (
        (SELECT p.ending IS NOT NULL AND NOT starts_with(child.parent_step, 'bikesched:unwind:')
         FROM bikesched_jobs p WHERE p.id = child.parent_id)
        OR (SELECT s.state IN ('failed', 'timed_out') FROM bikesched_steps s
            WHERE s.job_id = child.parent_id AND s.name = child.parent_step)) IS TRUE
$$;

-- Decides a wait for children. Their outcomes are copied to the step, so that every replay sees the same:
-- a JSON array of [position, result], or for a child that did not succeed [position, id, state, error, cancel_reason].
-- If the results are large together, [position, id, run] refers to each instead: see shared_results.sql.
CREATE OR REPLACE FUNCTION bikesched_settle_children(wait bikesched_steps, moment timestamptz)
RETURNS void LANGUAGE plpgsql :settings AS $$
DECLARE
    step text := wait.children->>'step';
    verdict text := 'succeeded';
    max_error_length integer := 30000000 / greatest((wait.children->'count')::integer, 1);  -- characters for each error
    outcomes text;
    bytes bigint;
    problem text;
    any_live boolean;
    any_unsuccessful boolean;
BEGIN
    IF step IS NULL THEN  -- a job that is being unwound waits for all its children, however they end
        IF bikesched_has_children(wait.job_id, NULL, '{live,held}') THEN
            RETURN;
        END IF;
    ELSE
        -- In this order, so that a child which fails between the two reads is seen by at least one.
        any_live := bikesched_has_children(wait.job_id, step, '{live,held,detached}');
        any_unsuccessful := NOT wait.children ? 'tolerant'
                            AND bikesched_has_children(wait.job_id, step, '{unsuccessful}');
        IF any_unsuccessful AND bikesched_has_unsuccessful_child(wait.job_id, step, false) THEN
            verdict := 'failed';
        ELSIF any_live THEN
            IF NOT bikesched_blocks_own_child(wait.job_id, step) THEN
                RETURN;
            END IF;
            problem := 'it waits for a child in its own group, which is full, so the child could never start';
        ELSIF (any_unsuccessful OR wait.children ? 'tolerant')
              AND bikesched_has_unsuccessful_child(wait.job_id, step, true) THEN
            RETURN;  -- that child's work stands, so the parent must not be told that it failed
        ELSE
            SELECT sum(octet_length(c.result)) INTO bytes FROM bikesched_jobs c
            WHERE c.parent_id = wait.job_id AND c.parent_step = step;
            IF bytes > 128 * 2 ^ 20 THEN
                problem := 'the results of its children cannot be stored: together they are larger than 128 MB';
            END IF;
        END IF;
        IF problem IS NULL THEN
            SELECT coalesce(json_agg(outcome), '[]') INTO outcomes FROM (
                SELECT CASE
                    WHEN c.state = 'succeeded' AND bikesched_is_large(bytes) AND bikesched_is_worth_a_reference(c.result)
                    THEN json_build_array(c.position, c.id, c.run)
                    WHEN c.state = 'succeeded' THEN json_build_array(c.position, c.result)
                    WHEN c.position < 1000 OR verdict = 'failed'
                    THEN json_build_array(c.position, c.id, c.state, c.error, c.cancel_reason)
                    -- In full, the errors of a large map could pass the 1 GB that a value can hold.
                    ELSE json_build_array(
                        c.position, c.id, c.state,
                        jsonb_set(c.error - 'traceback', '{message}',
                                  to_jsonb(bikesched_shortened(c.error->>'message', max_error_length))),
                        bikesched_shortened(c.cancel_reason, max_error_length)) END AS outcome
                FROM bikesched_jobs c
                WHERE c.parent_id = wait.job_id AND c.parent_step = step
                  AND bikesched_child_status(c.state, c.gate, c.detached)
                      IN ('unsuccessful', CASE WHEN verdict = 'succeeded' THEN 'succeeded' END)
                  AND NOT bikesched_awaits_resolving(c.state, c.ending)
                ORDER BY c.ended_at, c.position LIMIT CASE WHEN verdict = 'failed' THEN 1 END
            ) ended;
        ELSE
            verdict := 'failed';
        END IF;
    END IF;
    UPDATE bikesched_steps s
    SET state = verdict, ended_at = moment, wake_at = NULL, result = outcomes,
        children = CASE WHEN bikesched_is_large(bytes) THEN s.children || jsonb_build_object('result_bytes', bytes)
                        ELSE s.children END,
        error = CASE WHEN problem IS NOT NULL THEN jsonb_build_object('type', 'UsageError', 'message', problem)
                     WHEN verdict = 'failed' THEN nullif(outcomes::jsonb->0->3, 'null') END
    WHERE s.job_id = wait.job_id AND s.name = wait.name;
    IF verdict = 'failed' AND wait.children ? 'owned' THEN
        PERFORM bikesched_add_to_inbox('orphans', NULL, ARRAY[wait.job_id], ARRAY[step]);
    END IF;
END $$;

-- Starts as many further children of a map as its `parallelism` allows. Returns false if it skipped a locked child and
-- must be called again.
CREATE OR REPLACE FUNCTION bikesched_admit_children(parent uuid, step text)
RETURNS boolean LANGUAGE plpgsql :settings AS $$
DECLARE
    capacity integer;
    admitted uuid[];
BEGIN
    SELECT (s.children->'parallelism')::integer INTO capacity FROM bikesched_steps s
    WHERE s.job_id = parent AND s.name = step AND s.state IN ('waiting', 'due')
      AND (starts_with(step, 'bikesched:unwind:')
           OR (SELECT j.ending IS NULL FROM bikesched_jobs j WHERE j.id = parent))
      AND (s.children ? 'tolerant' OR NOT s.children ? 'parallelism'
           OR NOT bikesched_has_children(parent, step, '{unsuccessful}'));
    IF capacity IS NULL THEN
        RETURN true;
    END IF;
    SELECT * INTO capacity, admitted FROM bikesched_next_children(parent, step, capacity);
    PERFORM bikesched_enqueue(admitted, bikesched_due_after_last_permit(admitted), 'map');
    RETURN cardinality(admitted) >= capacity OR NOT bikesched_has_children(parent, step, '{held}');
END $$;

-- Cancels a batch of the children of that step or, with NULL, of any. Returns false if some remain.
CREATE OR REPLACE FUNCTION bikesched_cancel_children(parent uuid, step text)
RETURNS boolean LANGUAGE plpgsql :settings AS $$
BEGIN
    PERFORM bikesched_cancel(
        ARRAY(SELECT c.id FROM bikesched_uncancelled_children(parent, step) remaining
              CROSS JOIN LATERAL (
                  SELECT c.id FROM bikesched_jobs c
                  WHERE c.id = remaining AND CASE WHEN c.holds_mailbox THEN NOT bikesched_holder_is_locked(c.id) ELSE true END
                  FOR NO KEY UPDATE SKIP LOCKED) c
              LIMIT 2000),
        'its parent no longer waits for it',
        coalesce((SELECT j.compensate FROM bikesched_jobs j WHERE j.id = parent), true));
    RETURN NOT EXISTS (SELECT FROM bikesched_uncancelled_children(parent, step));
END $$;

-- The children that bikesched_cancel_children has yet to cancel. Children that the parent's own failure handler or
-- compensations wait for are left out.
CREATE OR REPLACE FUNCTION bikesched_uncancelled_children(parent uuid, step text)
RETURNS SETOF uuid LANGUAGE sql STABLE AS $$
    SELECT c.id FROM bikesched_jobs c
    WHERE c.parent_id = parent AND (step IS NULL OR c.parent_step = step)
      AND (c.ending IS NULL OR c.compensate AND (SELECT NOT p.compensate FROM bikesched_jobs p WHERE p.id = parent))
      AND bikesched_child_status(c.state, c.gate, c.detached) IN ('live', 'held')
      AND (step IS NOT NULL OR NOT starts_with(c.parent_step, 'bikesched:unwind:')
           OR (SELECT true FROM bikesched_steps s WHERE s.job_id = parent AND s.name = c.parent_step) IS NULL)
$$;
