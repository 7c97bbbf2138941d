-- Steps of the database's clock, as when NTP or an operator sets it, or after a failover. PostgreSQL has no monotonic
-- clock, so the nodes lend theirs: a statement that depends on elapsed time first says what the clock should read.

-- The sum of all steps so far. Subtracted from the clock it gives steady time, in which rates are measured.
CREATE OR REPLACE FUNCTION bikesched_clock_offset() RETURNS interval LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT s.total FROM bikesched_clock_steps s ORDER BY s.number DESC LIMIT 1), '0');
END $$;

-- How far the clock is ahead of steady time. It was checked when the statement began and may have stepped since,
-- so the statement is taken to have lasted no less than nothing, and no longer than `longest`.
CREATE OR REPLACE FUNCTION bikesched_clock_lead(longest interval) RETURNS interval LANGUAGE plpgsql STABLE AS $$
DECLARE
    elapsed interval := clock_timestamp() - statement_timestamp();
BEGIN
    RETURN bikesched_clock_offset() + elapsed - least(greatest(elapsed, '0'), longest);
END $$;

-- Makes up for a step, if the statement did not begin between `earliest` and `latest`, in seconds of the epoch.
-- `known_steps` is how many steps the node knew of when it last read the clock. If there are more by now, another node
-- has been quicker. Returns a new reading. A statement that was held up on its way looks like a step forward, which is
-- harmless: rates and node timeouts then lag by that much, once.
CREATE OR REPLACE FUNCTION bikesched_check_clock(
    known_steps bigint, earliest double precision, latest double precision, OUT steps bigint, OUT clock double precision
) LANGUAGE plpgsql :settings AS $$
DECLARE
    began double precision := date_part('epoch', statement_timestamp());
    step interval;
BEGIN
    steps := coalesce((SELECT max(s.number) FROM bikesched_clock_steps s), 0);
    IF known_steps IS NULL THEN  -- a node that starts cannot know what the clock did while no node ran
        PERFORM bikesched_shift_nodes('0');
    ELSIF steps <= known_steps AND began NOT BETWEEN earliest - 0.02 AND latest THEN
        PERFORM bikesched_lock('turns');
        step := (began - earliest) * interval '1 second';
        INSERT INTO bikesched_clock_steps VALUES (steps + 1, bikesched_clock_offset() + step) ON CONFLICT DO NOTHING;
        IF FOUND THEN
            DELETE FROM bikesched_clock_steps WHERE ctid = ANY (ARRAY(
                SELECT s.ctid FROM bikesched_clock_steps s WHERE s.number <= steps FOR UPDATE SKIP LOCKED));
            PERFORM bikesched_shift_nodes(step);
            PERFORM bikesched_keep_group_order() WHERE step < '0';
            PERFORM bikesched_notify('clock');
        END IF;
        steps := (SELECT max(s.number) FROM bikesched_clock_steps s);
    END IF;
    clock := date_part('epoch', clock_timestamp());
END $$;

-- Moves the nodes' last heartbeats with the clock, and never into the future.
CREATE OR REPLACE FUNCTION bikesched_shift_nodes(step interval) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE bikesched_nodes n SET (seen_at, expires_at) = (
        SELECT seen, seen + (n.expires_at - n.seen_at) FROM least(n.seen_at + step, clock_timestamp()) AS seen)
    WHERE n.id IN (
        -- After a step back, a heartbeat that is not in the future may have come since the step.
        SELECT n.id FROM bikesched_nodes n WHERE NOT n.dead AND (step > '0' OR n.seen_at > clock_timestamp())
        FOR UPDATE SKIP LOCKED);
END $$;

-- After a step back, jobs that were due and waited for their group's permit seem to be due in the future, and newer
-- jobs would overtake them. This makes them due now, and the newer ones just after.
CREATE OR REPLACE FUNCTION bikesched_keep_group_order() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := bikesched_now();
BEGIN
    PERFORM bikesched_enqueue(array_agg(id), array_agg(CASE
        WHEN changed_in > last_before_step THEN moment + interval '1 microsecond' ELSE least(run_at, moment) END))
    FROM (
        SELECT j.id, j.run_at, j.wake_at, j.changed_in, first_value(CASE WHEN j.run_at > moment THEN j.changed_in END)
               OVER (PARTITION BY j.group_digest ORDER BY j.run_at DESC) AS last_before_step
        FROM bikesched_jobs j
        WHERE j.group_digest IS NOT NULL AND j.ended_at IS NULL AND j.gate = 'group'
          AND j.wake_at IS DISTINCT FROM j.run_at  -- a job that is delayed has a timer for its due time
    ) waiter
    -- A timer that a group's rate has set is reset too.
    WHERE CASE WHEN run_at > moment OR wake_at > moment OR changed_in > last_before_step THEN (
        SELECT true FROM bikesched_jobs j WHERE j.id = waiter.id AND j.gate IS NOT NULL FOR NO KEY UPDATE SKIP LOCKED)
    END;
END $$;
