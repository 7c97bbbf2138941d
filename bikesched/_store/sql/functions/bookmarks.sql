-- Bookmarks keep index scans short while an old snapshot stops PostgreSQL from removing dead entries.
--
-- A scan that is repeated for every job, such as "the running jobs of this name", would walk over all the entries that
-- it has ever found. A bookmark records what the scan found, and which transactions it could not see yet. Rows carry
-- the transaction that last changed them in `changed_in`. So the next scan reads what the bookmark names, plus the
-- rows of those transactions, and misses nothing however late one of them commits.
--
-- A bookmark is only a shortcut. An outdated one still gives the right answer, and any of them may be deleted.
-- Those of the scans in bookmarked_*.sql exist only while vacuum is held back. fair_claims.sql always keeps its own.

-- How many entries this backend has read from an index lately, including those of dead rows. Only differences count.
CREATE OR REPLACE FUNCTION bikesched_index_reads(index text) RETURNS bigint
RETURN coalesce(pg_stat_get_xact_tuples_returned(to_regclass(index)), 0);

-- Whether some snapshot keeps the dead rows of the last hundred transactions, or of the last ten and for over a second.
CREATE OR REPLACE FUNCTION bikesched_vacuum_is_held_back() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF age(pg_snapshot_xmin(pg_current_snapshot())::xid) > 100 THEN
        RETURN true;  -- an old transaction has written, which saves reading the state of every backend
    END IF;
    RETURN EXISTS (
        SELECT FROM pg_stat_get_activity(NULL) a
        WHERE greatest(age(a.backend_xmin), age(a.backend_xid))
              > CASE WHEN a.xact_start < clock_timestamp() - interval '1 second' THEN 10 ELSE 100 END
          AND a.backend_type IS DISTINCT FROM 'autovacuum worker'
          AND (a.datid IS NULL OR a.datid = (SELECT d.oid FROM pg_database d WHERE d.datname = current_database()))
        UNION ALL SELECT FROM pg_get_replication_slots() s WHERE age(s.xmin) > 100
        UNION ALL SELECT FROM pg_prepared_xact() p WHERE age(p.transaction) > 100);
END $$;

-- A scan's latest bookmark. If it has none, only `subject` is set. Transaction ids mean nothing on another server, to
-- which a dump may have carried them, so a bookmark lasts only as long as the server's process.
CREATE OR REPLACE FUNCTION bikesched_bookmark(scan bytea) RETURNS bikesched_bookmarks LANGUAGE plpgsql STABLE AS $$
DECLARE
    saved bikesched_bookmarks;
BEGIN
    SELECT * INTO saved FROM bikesched_bookmarks b WHERE b.subject = scan ORDER BY b.version DESC LIMIT 1;
    IF saved.server_started_at <> pg_postmaster_start_time() THEN
        saved := NULL;
    END IF;
    saved.subject := scan;
    RETURN saved;
END $$;

-- The ranges of the transactions that a bookmark's scan did not see, in ascending order.
CREATE OR REPLACE FUNCTION bikesched_unseen(saved bikesched_bookmarks) RETURNS TABLE (low xid8, high xid8)
LANGUAGE sql IMMUTABLE AS $$
    SELECT unnest(saved.unseen || coalesce(saved.unseen_from, '0')), unnest(saved.unseen || xid8 '9223372036854775807')
$$;

-- Whether a scan that read that many index entries to find `live` rows should save a new bookmark.
CREATE OR REPLACE FUNCTION bikesched_is_wasteful(reads bigint, live integer) RETURNS boolean
IMMUTABLE RETURN reads > live + 12;

-- Replaces a bookmark. `seen` is a snapshot from before the scan. With `resume_at`, the next scan also reads the rows
-- of that transaction and all later ones, and those of the transactions in `again`. Each version is a new row, because
-- a lookup would walk over all the dead versions of a row that is updated, whereas the newest row is the last in the index.
CREATE OR REPLACE FUNCTION bikesched_save_bookmark(
    saved bikesched_bookmarks, seen pg_snapshot, resume_at xid8 = NULL, always boolean = false, again xid8[] = NULL
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF saved.version IS NOT NULL THEN
        DELETE FROM bikesched_bookmarks WHERE ctid = ANY (ARRAY(
            SELECT b.ctid FROM bikesched_bookmarks b WHERE b.subject = saved.subject AND b.version = saved.version
            FOR UPDATE SKIP LOCKED));
    END IF;
    IF always OR bikesched_vacuum_is_held_back() THEN
        resume_at := least(resume_at, pg_snapshot_xmax(seen));
        INSERT INTO bikesched_bookmarks (
            subject, server_started_at, unseen_from, unseen, job_ids, due_at, created_at, job_id, position)
        VALUES (saved.subject, pg_postmaster_start_time(), resume_at,
                -- This transaction may change more rows after the scan.
                ARRAY(SELECT xid FROM (SELECT pg_snapshot_xip(seen) UNION SELECT pg_current_xact_id()
                                       UNION SELECT unnest(again)) AS open (xid)
                      WHERE xid < resume_at ORDER BY xid),
                saved.job_ids, saved.due_at, saved.created_at, saved.job_id, saved.position);
    END IF;
END $$;

-- Deletes a batch of bookmarks if vacuum is no longer held back. Returns how many.
CREATE OR REPLACE FUNCTION bikesched_expire_bookmarks(batch integer) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    deleted integer;
BEGIN
    DELETE FROM bikesched_bookmarks WHERE NOT (SELECT bikesched_vacuum_is_held_back()) AND ctid = ANY (ARRAY(
        SELECT b.ctid FROM bikesched_bookmarks b ORDER BY b.subject LIMIT batch FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS deleted = ROW_COUNT;
    RETURN deleted;
END $$;
