-- Steady time, which goes on evenly when NTP, an operator or a failover steps the database's clock. Rates use it.
-- PostgreSQL has no monotonic clock, so the nodes lend theirs: a statement that needs steady time first says what it
-- should be. That statement relies on nothing else. The recorded offset only lets nodes agree, and starts a new one off.

-- How far the clock was ahead of steady time when a node last found that it had stepped.
CREATE OR REPLACE FUNCTION bikesched_clock_offset() RETURNS interval LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT s.total FROM bikesched_clock_steps s ORDER BY s.number DESC LIMIT 1), '0');
END $$;

-- No earlier than any time that the clock showed before its last recorded step, in seconds of the epoch.
CREATE OR REPLACE FUNCTION bikesched_clock_peak() RETURNS double precision LANGUAGE plpgsql STABLE :settings AS $$
BEGIN
    RETURN (SELECT s.steady + date_part('epoch', s.total + s.set_back) FROM bikesched_clock_steps s
            ORDER BY s.number DESC LIMIT 1);
END $$;

-- How far the clock is ahead of steady time now. It was checked when the statement began and may have stepped since,
-- so the statement is taken to have lasted no less than nothing, and no longer than `longest`.
CREATE OR REPLACE FUNCTION bikesched_clock_lead(longest interval) RETURNS interval LANGUAGE plpgsql STABLE AS $$
DECLARE
    checked interval := nullif(current_setting('bikesched.clock_offset', true), '');
    elapsed interval := clock_timestamp() - statement_timestamp();
BEGIN
    RETURN coalesce(checked, bikesched_clock_offset()) + elapsed - least(greatest(elapsed, '0'), longest);
END $$;

CREATE OR REPLACE FUNCTION bikesched_steady_time(longest interval) RETURNS timestamptz LANGUAGE plpgsql AS $$
DECLARE
    before timestamptz;
    steady timestamptz;
BEGIN
    LOOP  -- the clock is read twice, so try again if it has stepped in between
        before := clock_timestamp();
        steady := bikesched_now() - bikesched_clock_lead(longest);
        EXIT WHEN clock_timestamp() - before BETWEEN '0' AND '20 ms';
    END LOOP;
    RETURN steady;
END $$;

-- Steady time is no earlier than this. Test with it whether a period has ended.
CREATE OR REPLACE FUNCTION bikesched_steady_earliest() RETURNS timestamptz
RETURN bikesched_steady_time('0.1 s')
    - coalesce(nullif(current_setting('bikesched.clock_doubt', true), '')::interval, '0');

-- Steady time is no later than this. Begin a period with it.
CREATE OR REPLACE FUNCTION bikesched_steady_latest() RETURNS timestamptz RETURN bikesched_steady_time('10 s');

-- Sets steady time for this statement. The node expects it to have begun between `earliest` and `latest`, in seconds
-- of the epoch, or passes NULL if it has just started. `known_step` is the last step that it has seen recorded.
-- A statement that was held up on its way looks like a step forward. So that is left in `doubt`, unless the
-- node has confirmed it with a second statement.
-- Returns the steady time at which the statement began. A later reading could include a step that was not checked.
CREATE OR REPLACE FUNCTION bikesched_check_clock(
    earliest double precision, latest double precision, known_step bigint,
    last_read double precision,  -- only of a node that started lately, and may have taken a stepped clock for steady
    confirmed_offset double precision,  -- the offset at the node's last reading; NULL in that second statement
    OUT steady double precision, OUT doubt double precision, OUT step bigint, OUT clock_offset double precision
) LANGUAGE plpgsql :settings AS $$
DECLARE
    began double precision := date_part('epoch', statement_timestamp());
    newest bikesched_clock_steps;
BEGIN
    SELECT * INTO newest FROM bikesched_clock_steps s ORDER BY s.number DESC LIMIT 1;
    step := coalesce(newest.number, 0);
    clock_offset := coalesce(date_part('epoch', newest.total), 0);
    steady := began - clock_offset;
    doubt := 0;
    IF earliest IS NULL THEN
        PERFORM bikesched_notify('clock');  -- the running nodes can tell whether the clock has just stepped
    ELSIF steady BETWEEN earliest - 0.02 AND latest THEN
        NULL;  -- as expected
    ELSIF step <> known_step AND (newest.steady > latest OR newest.steady < last_read - 0.1) THEN
        NULL;  -- the node that recorded it keeps another time than this one, which gives way so that they agree
    ELSIF steady > earliest AND began - confirmed_offset NOT BETWEEN earliest - 0.02 AND latest THEN
        doubt := steady - earliest;
        steady := earliest;
        PERFORM bikesched_notify('clock') WHERE doubt > 1;  -- rates stall until a node has looked
    ELSE
        steady := earliest;
        clock_offset := began - earliest;
        step := step + bikesched_record_clock_step(step, steady, clock_offset * interval '1 second')::integer;
    END IF;
    PERFORM set_config('bikesched.clock_offset', (clock_offset * interval '1 second')::text, true),
            set_config('bikesched.clock_doubt', (doubt * interval '1 second')::text, true);
END $$;

-- Records the clock's new offset, unless another node has recorded one since step `previous`. Returns whether it did.
-- It stores the whole offset, so the next check corrects a step that was recorded twice, late or wrongly.
CREATE OR REPLACE FUNCTION bikesched_record_clock_step(previous bigint, steady double precision, total interval)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    newest bikesched_clock_steps;
    back interval;
BEGIN
    IF NOT bikesched_try_lock('clock') THEN
        RETURN false;
    END IF;
    SELECT * INTO newest FROM bikesched_clock_steps s ORDER BY s.number DESC LIMIT 1;
    IF newest.number <> previous THEN
        RETURN false;
    END IF;
    back := greatest(coalesce(newest.total, '0') - total, '0');
    DELETE FROM bikesched_clock_steps WHERE ctid = ANY (ARRAY(
        SELECT s.ctid FROM bikesched_clock_steps s FOR UPDATE SKIP LOCKED));
    INSERT INTO bikesched_clock_steps VALUES (previous + 1, total, steady, coalesce(newest.set_back, '0') + back);
    IF back > '0.1 s' THEN  -- the timers that groups' rates have set are now too late
        PERFORM bikesched_lock('turns');
        PERFORM bikesched_add_to_inbox('group', ARRAY(
            SELECT j.group_digest FROM bikesched_jobs j
            WHERE j.gate IN ('group', 'rate') AND j.wake_at IS DISTINCT FROM j.run_at AND j.wake_at IS NOT NULL));
    END IF;
    PERFORM bikesched_notify('clock');
    RETURN true;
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
