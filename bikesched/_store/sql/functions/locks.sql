-- Taking locks without waiting. An operator's open transaction may hold any row for hours, and that must delay only the
-- job that the row belongs to. So the engine skips what is locked, and comes back to it.

CREATE OR REPLACE FUNCTION bikesched_try_lock(subject text) RETURNS boolean
RETURN pg_try_advisory_xact_lock('bikesched_jobs'::regclass::oid::integer, hashtext(subject));

-- Locks those of the jobs that are free, and returns those that another transaction holds.
CREATE OR REPLACE FUNCTION bikesched_skip_locked_jobs(ids uuid[]) RETURNS uuid[] LANGUAGE plpgsql AS $$
DECLARE
    locked uuid[] := ARRAY(SELECT j.id FROM bikesched_jobs j WHERE j.id = ANY (ids) FOR NO KEY UPDATE SKIP LOCKED);
BEGIN
    IF cardinality(locked) = cardinality(ids) THEN
        RETURN '{}';
    END IF;
    RETURN ARRAY(SELECT j.id FROM bikesched_jobs j WHERE j.id = ANY (bikesched_without(ids, locked)));
END $$;

-- Locks those of the named steps that exist and are free, and returns the jobs of those that another transaction holds.
CREATE OR REPLACE FUNCTION bikesched_skip_locked_steps(job_ids uuid[], names text[])
RETURNS uuid[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT DISTINCT given.job_id FROM unnest(job_ids, names) AS given (job_id, name)
        WHERE coalesce(
            (SELECT s.topics IS NOT NULL AND bikesched_wait_is_locked(s.job_id, s.name, s.topics)
             FROM bikesched_steps s WHERE s.job_id = given.job_id AND s.name = given.name FOR UPDATE SKIP LOCKED),
            (SELECT true FROM bikesched_steps s WHERE s.job_id = given.job_id AND s.name = given.name)));
END $$;

-- Locks a step's free rows in bikesched_waits, which are deleted when it ends. Returns whether any was not free.
CREATE OR REPLACE FUNCTION bikesched_wait_is_locked(job uuid, step_name text, topics bytea[])
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM unnest(topics) AS given (topic)
        WHERE CASE WHEN (SELECT true FROM bikesched_waits w
                         WHERE w.topic = given.topic AND w.job_id = job AND w.step = step_name FOR UPDATE SKIP LOCKED)
                   THEN false
                   ELSE (SELECT true FROM bikesched_waits w
                         WHERE w.topic = given.topic AND w.job_id = job AND w.step = step_name) END);
END $$;

-- Locks a job's free rows in bikesched_mailbox_holders, which change when it ends. Returns whether any was not free.
CREATE OR REPLACE FUNCTION bikesched_holder_is_locked(job uuid) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT count(*) FROM bikesched_mailbox_holders h WHERE h.job_id = job)
           > (SELECT count(*) FROM (SELECT FROM bikesched_mailbox_holders h WHERE h.job_id = job FOR UPDATE SKIP LOCKED) free);
END $$;

-- The same for a job's streams, which change when it restarts.
CREATE OR REPLACE FUNCTION bikesched_stream_is_locked(job uuid) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT count(*) FROM bikesched_streams s WHERE s.job_id = job)
           > (SELECT count(*) FROM (SELECT FROM bikesched_streams s WHERE s.job_id = job FOR UPDATE SKIP LOCKED) free);
END $$;

-- Takes locked jobs that may be about to end, and returns those whose mailboxes another transaction keeps them from releasing.
CREATE OR REPLACE FUNCTION bikesched_skip_locked_holders(ids uuid[]) RETURNS uuid[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(SELECT j.id FROM bikesched_jobs j
                 WHERE j.id = ANY (ids) AND CASE WHEN j.holds_mailbox THEN bikesched_holder_is_locked(j.id) END);
END $$;

-- In PL/pgSQL, because a SQL function with a subquery is not inlined, and would be planned anew in each transaction.
CREATE OR REPLACE FUNCTION bikesched_without(elements anyarray, unwanted anyarray)
RETURNS anyarray LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF cardinality(unwanted) > 0 THEN
        RETURN ARRAY(SELECT unnest(elements) EXCEPT SELECT unnest(unwanted));
    END IF;
    RETURN elements;
END $$;

-- Puts entries into the inbox that a lock kept from being handled. It sends no notification, which would have them
-- tried again at once. Returns whether there were any.
CREATE OR REPLACE FUNCTION bikesched_return_to_inbox(kind text, digests bytea[], job_ids uuid[] DEFAULT NULL)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF cardinality(digests) > 0 OR cardinality(job_ids) > 0 THEN
        INSERT INTO bikesched_inbox (kind, digest, job_id, put_off)
        SELECT DISTINCT bikesched_return_to_inbox.kind, unnest(digests), unnest(job_ids), true;
        RETURN true;
    END IF;
    RETURN false;
END $$;

-- Cancels those of the jobs that are free. The caller asks again for the `skipped` ones.
CREATE OR REPLACE FUNCTION bikesched_try_cancel(
    ids uuid[], reason text, undo boolean, OUT cancelled uuid[], OUT skipped uuid[]
) LANGUAGE plpgsql :settings AS $$
BEGIN
    ids := ARRAY(SELECT j.id FROM bikesched_jobs j WHERE j.id = ANY (ids) AND j.ended_at IS NULL);
    skipped := bikesched_skip_locked_jobs(ids);
    skipped := skipped || bikesched_skip_locked_holders(bikesched_without(ids, skipped));
    cancelled := bikesched_cancel(bikesched_without(ids, skipped), reason, undo);
END $$;

-- Deletes these locked jobs, except those with a step, idempotency key, mailbox or stream that another transaction has
-- locked. That is rare, so it first tries without looking.
CREATE OR REPLACE FUNCTION bikesched_delete_unlocked(ids uuid[]) RETURNS void
LANGUAGE plpgsql :settings SET lock_timeout = '20ms' AS $$
DECLARE
    skipped uuid[];
BEGIN
    DELETE FROM bikesched_jobs j WHERE j.id = ANY (ids);
EXCEPTION WHEN lock_not_available THEN
    SELECT bikesched_skip_locked_steps(array_agg(s.job_id), array_agg(s.name) COLLATE "default") INTO skipped
    FROM bikesched_steps s WHERE s.job_id = ANY (ids);
    DELETE FROM bikesched_jobs j WHERE j.id = ANY (bikesched_without(ids, skipped))
      AND NOT bikesched_key_is_locked(bikesched_digest(j.name, j.idempotency_key))
      AND NOT bikesched_holder_is_locked(j.id) AND NOT bikesched_stream_is_locked(j.id);
END $$;

-- Locks an idempotency key, unless another transaction holds it. Returns whether one does.
CREATE OR REPLACE FUNCTION bikesched_key_is_locked(key bytea) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN key IS NOT NULL AND EXISTS (
        SELECT FROM bikesched_idempotency_keys k WHERE k.digest = key
          AND (SELECT true FROM bikesched_idempotency_keys own WHERE own.digest = k.digest FOR UPDATE SKIP LOCKED) IS NULL);
END $$;
