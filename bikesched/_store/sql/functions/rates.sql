-- A rate's budget over a sliding window. A handler's `rate`, its `group_rate` and a Limit's rate all keep theirs here,
-- in bikesched_starts. Callers hold a lock on the rate's `subject` while they take from it.

-- Bounds on steady time: see clock_steps.sql. Rates read no other time. A statement that has not checked the clock is
-- refused, and the node sends it again with the check, so no path to a rate can go by a clock that has stepped.
CREATE OR REPLACE FUNCTION bikesched_rate_time(OUT earliest timestamptz, OUT latest timestamptz) LANGUAGE plpgsql AS $$
BEGIN
    IF coalesce(current_setting('bikesched.clock_offset', true), '') = '' THEN
        RAISE 'a statement that applies a rate must first call bikesched_check_clock' USING ERRCODE = 'BK001';
    END IF;
    earliest := bikesched_steady_earliest();
    latest := bikesched_steady_latest();
END $$;

-- The work begins a little after it is counted, so a window is a little longer than asked.
CREATE OR REPLACE FUNCTION bikesched_rate_span(per double precision) RETURNS interval
IMMUTABLE RETURN (per + least(per / 25, 0.1)) * interval '1 second';

-- How much was taken after `since`. With a running total, a window of any length takes two lookups.
CREATE OR REPLACE FUNCTION bikesched_rate_used(subject bytea, since timestamptz) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(
        (SELECT s.total FROM bikesched_starts s WHERE s.digest = subject ORDER BY s.at DESC, s.total DESC LIMIT 1)
        - (SELECT s.total - s.count FROM bikesched_starts s WHERE s.digest = subject AND s.at > since
           ORDER BY s.at, s.total LIMIT 1), 0);
END $$;

-- The `room` that a rate has now, which is negative if it is overdrawn, and in how many seconds it has room for
-- `needed`. That is NULL if it never will.
CREATE OR REPLACE FUNCTION bikesched_rate_room(
    subject bytea, allowed integer, per double precision, needed bigint, OUT room bigint, OUT free_in double precision
) LANGUAGE plpgsql STRICT AS $$
DECLARE
    steady record := bikesched_rate_time();
    since timestamptz := steady.earliest - bikesched_rate_span(per);
    newest bikesched_starts;
BEGIN
    SELECT * INTO newest FROM bikesched_starts s WHERE s.digest = subject ORDER BY s.at DESC, s.total DESC LIMIT 1;
    IF newest.at > steady.latest + interval '0.25 s' THEN
        PERFORM bikesched_redate_starts(subject, steady.latest) WHERE bikesched_lock_starts(subject, steady.latest);
    END IF;
    room := allowed - CASE WHEN newest.at > since THEN bikesched_rate_used(subject, since) ELSE 0 END;
    IF room >= needed THEN
        free_in := 0;
    ELSIF needed <= allowed THEN
        free_in := least(date_part('epoch', bikesched_rate_span(per)), bikesched_seconds(since, (
            SELECT s.at FROM bikesched_starts s
            WHERE s.digest = subject AND s.at > since AND newest.total - s.total <= allowed - needed
            ORDER BY s.at, s.total LIMIT 1)));
    END IF;
END $$;

-- Locks a rate's entries from that time on, unless another transaction holds one. They are then left as they are, which
-- only wastes room.
CREATE OR REPLACE FUNCTION bikesched_lock_starts(subject bytea, since timestamptz) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT count(*) FROM (
                SELECT FROM bikesched_starts s WHERE s.digest = subject AND s.at >= since FOR UPDATE SKIP LOCKED) locked)
         = (SELECT count(*) FROM bikesched_starts s WHERE s.digest = subject AND s.at >= since);
END $$;

-- Moves starts that are dated in the future to the present, in their order. The clock stepped while they were recorded,
-- or while no node ran, and they would stall the rate for as long as that step.
CREATE OR REPLACE FUNCTION bikesched_redate_starts(subject bytea, present timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE bikesched_starts s SET at = present + future.n * interval '1 microsecond'
    FROM (SELECT f.ctid, row_number() OVER (ORDER BY f.at, f.total) AS n FROM bikesched_starts f
          WHERE f.digest = subject AND f.at > present) future
    WHERE s.ctid = future.ctid;
END $$;

-- Takes from a rate, whether or not it has room. Returns the time of the entry, by which it can be refunded.
CREATE OR REPLACE FUNCTION bikesched_charge_rate(subject bytea, per double precision, amount integer)
RETURNS timestamptz LANGUAGE plpgsql STRICT AS $$
DECLARE
    recorded timestamptz := (bikesched_rate_time()).latest;
    newest bikesched_starts;
BEGIN
    SELECT * INTO newest FROM bikesched_starts s WHERE s.digest = subject ORDER BY s.at DESC, s.total DESC LIMIT 1;
    recorded := greatest(recorded, newest.at + interval '1 microsecond');  -- the totals must rise with the times
    INSERT INTO bikesched_starts
    VALUES (subject, recorded, bikesched_after(recorded, per + 1), amount, coalesce(newest.total, 0) + amount);
    RETURN recorded;
END $$;

-- Gives back parts of the entries of these times. The entries themselves shrink: a negative one of its own would
-- outlast them in the window, and then let too much through.
CREATE OR REPLACE FUNCTION bikesched_refund_rate(subject bytea, times timestamptz[], amounts integer[])
RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    since timestamptz := (SELECT min(at) FROM unnest(times) at);
BEGIN
    IF NOT bikesched_lock_starts(subject, since) THEN
        RETURN;
    END IF;
    UPDATE bikesched_starts s SET count = s.count - later.own, total = s.total - later.so_far
    FROM (
        SELECT e.ctid, refund.own, sum(refund.own) OVER (ORDER BY e.at, e.total) AS so_far FROM bikesched_starts e
        CROSS JOIN LATERAL (SELECT least(coalesce(sum(r.amount), 0), e.count) AS own
                            FROM unnest(times, amounts) AS r (at, amount) WHERE r.at = e.at) refund
        WHERE e.digest = subject AND e.at >= since) later
    WHERE s.ctid = later.ctid AND later.so_far > 0;
END $$;
