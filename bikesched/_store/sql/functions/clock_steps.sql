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
    total interval := bikesched_clock_offset();
    elapsed interval := clock_timestamp() - statement_timestamp();
BEGIN
    IF current_setting('bikesched.checked_offset', true) NOT IN ('', total::text) THEN
        RETURN total;  -- another node has recorded a step since the check, which must not count twice
    END IF;
    RETURN total + elapsed - least(greatest(elapsed, '0'), longest);
END $$;

-- Makes up for a step, if the statement did not begin between `earliest` and `latest`, in seconds of the epoch.
-- `known_offset` is the sum of the steps that were recorded when the node last read the clock. Returns a new reading.
-- A statement that was held up on its way looks like a step forward, which is harmless: rates and node timeouts then
-- lag by that much, once.
CREATE OR REPLACE FUNCTION bikesched_check_clock(
    known_offset double precision, earliest double precision, latest double precision,
    OUT clock_offset double precision, OUT clock double precision
) LANGUAGE plpgsql :settings AS $$
DECLARE
    began double precision := date_part('epoch', statement_timestamp());
    total interval := bikesched_clock_offset();
    recorded_since double precision := date_part('epoch', total) - known_offset;
BEGIN
    IF known_offset IS NULL THEN  -- a node that starts cannot know what the clock did while no node ran
        PERFORM bikesched_shift_nodes('0');
    ELSIF began NOT BETWEEN earliest - 0.02 AND latest
        -- The steps that other nodes have recorded may explain it. Their delays make each look a little too large.
        AND (recorded_since = 0 OR began - recorded_since NOT BETWEEN earliest - 1 AND latest)
    THEN
        PERFORM bikesched_record_clock_step(total, (began - recorded_since - earliest) * interval '1 second');
        total := bikesched_clock_offset();
    END IF;
    PERFORM set_config('bikesched.checked_offset', total::text, true);
    clock_offset := date_part('epoch', total);
    clock := date_part('epoch', clock_timestamp());
END $$;

-- Records that the clock has stepped since its offset was `old_total`, unless another node has just done so.
CREATE OR REPLACE FUNCTION bikesched_record_clock_step(old_total interval, step interval)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    recorded_since interval;
BEGIN
    PERFORM bikesched_lock('turns');
    recorded_since := bikesched_clock_offset() - old_total;
    IF abs(date_part('epoch', recorded_since)) >= abs(date_part('epoch', step)) / 2 THEN
        RETURN;
    END IF;
    WITH outdated AS (
        DELETE FROM bikesched_clock_steps WHERE ctid = ANY (ARRAY(
            SELECT s.ctid FROM bikesched_clock_steps s FOR UPDATE SKIP LOCKED))
    )
    INSERT INTO bikesched_clock_steps
    SELECT coalesce(max(s.number), 0) + 1, old_total + step FROM bikesched_clock_steps s;
    PERFORM bikesched_shift_nodes(step - recorded_since);
    IF step < '0' THEN  -- the timers that groups' rates have set are now too late
        PERFORM bikesched_add_to_inbox('group', ARRAY(
            SELECT j.group_digest FROM bikesched_jobs j
            WHERE j.gate = 'group' AND j.wake_at IS DISTINCT FROM j.run_at AND j.wake_at IS NOT NULL));
    END IF;
    PERFORM bikesched_notify('clock');
END $$;

-- Moves the nodes' last heartbeats with the clock, and never into the future.
CREATE OR REPLACE FUNCTION bikesched_shift_nodes(step interval) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- A row that is locked cannot be moved, and its node would look dead. Activity counts as a heartbeat too.
    INSERT INTO bikesched_activity
    SELECT least(greatest(n.seen_at, active.at) + step, clock_timestamp()), n.id, 0, 0, 0, 0
    FROM bikesched_nodes n
    CROSS JOIN LATERAL (SELECT max(a.at) AS at FROM bikesched_activity a
                        WHERE a.at > n.seen_at AND a.node_id = n.id) active
    WHERE NOT n.dead AND step > '0'
    ON CONFLICT DO NOTHING;
    UPDATE bikesched_nodes n SET (seen_at, expires_at) = (
        SELECT seen, seen + (n.expires_at - n.seen_at) FROM least(n.seen_at + step, clock_timestamp()) AS seen)
    WHERE n.id IN (
        -- After a step back, a heartbeat that is not in the future may have come since the step.
        SELECT n.id FROM bikesched_nodes n WHERE NOT n.dead AND (step > '0' OR n.seen_at > clock_timestamp())
        FOR UPDATE SKIP LOCKED);
END $$;

-- A job that waits for its group's permit is due unless it has a timer for its due time. After a step back, that time
-- may be in the future again. This returns the latest such time in a group, or NULL if none is after `moment`.
CREATE OR REPLACE FUNCTION bikesched_due_in_future(digest bytea, moment timestamptz)
RETURNS TABLE (latest timestamptz) LANGUAGE sql STABLE AS $$
    SELECT max(j.run_at) FROM bikesched_jobs j
    WHERE j.group_digest = digest AND j.gate = 'group' AND j.wake_at IS DISTINCT FROM j.run_at AND j.run_at > moment
$$;

-- Puts those of these new jobs that are due at `moment` behind their groups' jobs from before a step back.
CREATE OR REPLACE FUNCTION bikesched_keep_group_order(ids uuid[], groups bytea[], moment timestamptz)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    ahead record;
BEGIN
    FOR ahead IN
        SELECT digest, due.latest FROM (SELECT DISTINCT unnest(groups)) AS given (digest)
        CROSS JOIN bikesched_due_in_future(digest, moment) due WHERE due.latest IS NOT NULL
    LOOP
        UPDATE bikesched_jobs j SET run_at = ahead.latest + interval '1 microsecond'
        WHERE j.id = ANY (ARRAY(SELECT id FROM unnest(ids, groups) AS given (id, digest) WHERE digest = ahead.digest))
          AND j.gate = 'group' AND j.run_at = moment AND j.changed_in = pg_current_xact_id();
    END LOOP;
END $$;
