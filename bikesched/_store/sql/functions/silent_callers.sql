-- Keeping NOTIFY out of callers' transactions when they are busy.
--
-- A transaction that notifies holds one lock for the whole server until its commit is flushed, so an application's
-- commits would queue behind each other. A caller therefore notifies only while some node asks for that, by holding the
-- advisory lock 'listeners'. Nodes stop asking, and poll instead, once they are told that callers overlap.
--
-- A *silent* caller holds the lock 'silent callers' until its transaction ends. A node that asks for notifications
-- again keeps polling until that lock is free, so it misses no commit, whatever becomes of the caller's process.

-- Call this first in whatever joins a caller's transaction. It decides whether bikesched_notify says anything there,
-- and returns whether the transaction is silent.
CREATE OR REPLACE FUNCTION bikesched_join_caller() RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    space integer := bikesched_lock_space();
    -- One expression, so that no cancellation comes between the session's lock and its release.
    silent boolean := CASE WHEN pg_try_advisory_lock(space, hashtext('listeners')) THEN
        pg_try_advisory_xact_lock_shared(space, hashtext('silent callers'))::integer
        + pg_advisory_unlock(space, hashtext('listeners'))::integer = 2 ELSE false END;
    setting text := set_config('bikesched.silent', CASE WHEN silent THEN bikesched_channel() ELSE '' END, true);
BEGIN
    IF NOT silent AND NOT pg_try_advisory_xact_lock(space, hashtext('notifying caller')) THEN
        PERFORM bikesched_notify('crowded');
    END IF;
    RETURN silent;
END $$;

-- Whether the transaction of a silent caller is open.
CREATE OR REPLACE FUNCTION bikesched_has_silent_callers() RETURNS boolean
RETURN CASE WHEN pg_try_advisory_lock(bikesched_lock_space(), hashtext('silent callers'))
            THEN NOT pg_advisory_unlock(bikesched_lock_space(), hashtext('silent callers')) ELSE true END;
