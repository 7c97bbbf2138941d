-- The advisory locks under which permits are granted, so that none is granted twice: one for each group, unique key,
-- parent and mailbox to start a successor for. They share 2,048 locks, so that PostgreSQL's lock table cannot overflow.
--
-- Each is taken after a share of the lock 'turns', so holding that exclusively stops all grants. A transaction
-- waits for them only once, in ascending order and before it holds any, so that there is no deadlock.

-- `subject` is a digest or a job's id. The empty digest stands for the work of bikesched_regroup.
CREATE OR REPLACE FUNCTION bikesched_permit_lock(subject bytea) RETURNS integer
IMMUTABLE RETURN CASE WHEN subject = '' THEN 0 ELSE get_byte(subject, 14) % 8 * 256 + get_byte(subject, 15) END;

-- The lock that an entry of the inbox needs, or NULL if the row locks of its jobs are enough.
CREATE OR REPLACE FUNCTION bikesched_entry_lock(kind text, digest bytea, job_id uuid) RETURNS integer
IMMUTABLE RETURN CASE WHEN kind IN ('group', 'unique', 'successor') THEN bikesched_permit_lock(digest)
                      WHEN kind IN ('child', 'orphans') THEN bikesched_permit_lock(uuid_send(job_id)) END;

-- Waits for the locks of these groups or unique keys.
CREATE OR REPLACE FUNCTION bikesched_lock_permits(digests bytea[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM bikesched_lock_shared('turns');
    PERFORM pg_advisory_xact_lock(bikesched_lock_space(), number)
    FROM (SELECT DISTINCT bikesched_permit_lock(digest) FROM unnest(digests) digest ORDER BY 1) AS locks (number);
END $$;

-- For changes that concern every group, and for a transaction that stores unique keys in several statements, which
-- could not take their locks in order.
CREATE OR REPLACE FUNCTION bikesched_lock_all_permits() RETURNS void LANGUAGE plpgsql :settings AS $$
BEGIN
    PERFORM bikesched_lock('turns');
END $$;

-- Deletes and returns a batch of the inbox's oldest entries, and holds the locks that they need. Other nodes do the same
-- at the same time. It `passed_over` entries if another transaction had taken them. It leaves those whose lock is not
-- free, and then there is `more`, as there is after a full batch.
CREATE OR REPLACE FUNCTION bikesched_take_inbox_entries(
    batch integer, with_put_off boolean, OUT entries bikesched_inbox[], OUT more boolean, OUT passed_over boolean
) LANGUAGE plpgsql AS $$
DECLARE
    most_batches CONSTANT integer := 16;
    longest_wait CONSTANT integer := 1000;  -- in transactions, after which an entry no longer gives way to later ones
    oldest tid[];
    own tid[];
    first tid;
    must_wait boolean := false;
BEGIN
    PERFORM bikesched_lock_shared('turns');
    FOR n IN 0 .. most_batches - 1 LOOP  -- in a backlog, look behind the batches that other nodes have taken
        oldest := (bikesched_next_inbox_entries((n + 1) * batch))[n * batch + 1:];
        own := ARRAY(SELECT i.ctid FROM bikesched_inbox i
                     WHERE i.ctid = ANY (oldest) AND (with_put_off OR i.put_off IS NOT TRUE) FOR UPDATE SKIP LOCKED);
        passed_over := n > 0 OR cardinality(own) < cardinality(oldest);
        EXIT WHEN own <> '{}' OR cardinality(oldest) < batch;
    END LOOP;
    more := false;
    IF own = '{}' THEN
        RETURN;
    END IF;
    first := CASE WHEN oldest[1] = ANY (own) THEN oldest[1] ELSE own[1] END;
    LOOP
        PERFORM pg_advisory_xact_lock(bikesched_lock_space(), bikesched_entry_lock(i.kind, i.digest, i.job_id))
        FROM bikesched_inbox i WHERE i.ctid = first AND (must_wait OR age(i.changed_in::xid) > longest_wait);
        WITH taken AS (
            DELETE FROM bikesched_inbox i WHERE i.ctid = ANY (own) AND pg_try_advisory_xact_lock(
                bikesched_lock_space(), bikesched_entry_lock(i.kind, i.digest, i.job_id)) IS NOT FALSE
            RETURNING i
        )
        SELECT array_agg(i) INTO entries FROM taken;
        EXIT WHEN entries IS NOT NULL;
        must_wait := true;  -- no lock was free, and the caller would only come back at once
    END LOOP;
    more := cardinality(oldest) = batch OR cardinality(entries) < cardinality(own);
END $$;

-- The fair names that have no group limit, so that a job's end frees no permit that another waits for. The lock keeps
-- that true until the commit. While limits are being changed it returns none.
CREATE OR REPLACE FUNCTION bikesched_names_without_permits() RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    IF NOT pg_try_advisory_xact_lock_shared(bikesched_lock_space(), hashtext('turns')) THEN
        RETURN '{}';
    END IF;
    RETURN ARRAY(SELECT h.name FROM bikesched_fair_handlers() h WHERE NOT bikesched_has_group_limit(h));
END $$;
