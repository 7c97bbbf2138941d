-- The start of a round of retention.

-- The states, names and queues that may have jobs past their retention, and that retention. A last row has only how
-- many index entries it read, if vacuum is held back: those of all the jobs deleted since then are among them.
CREATE OR REPLACE FUNCTION bikesched_expired_buckets()
RETURNS TABLE (state text, name text, queue text, retention double precision, dead_entries bigint)
LANGUAGE plpgsql :settings AS $$
DECLARE
    reads bigint := bikesched_index_reads('bikesched_jobs_shelves');
BEGIN
    RETURN QUERY
    SELECT kept.state, bucket.name, bucket.queue, kept.seconds, NULL::bigint
    FROM bikesched_retention() r,
         LATERAL (VALUES ('succeeded', r.keep), ('cancelled', r.keep), ('failed', r.keep_failed)) AS kept (state, seconds),
         bikesched_buckets(kept.state) bucket
    WHERE kept.seconds IS NOT NULL AND bucket.oldest <= bikesched_after(bikesched_now(), -kept.seconds)
      AND (r.only_names IS NULL OR bucket.name = ANY (r.only_names));
    reads := bikesched_index_reads('bikesched_jobs_shelves') - reads;
    dead_entries := CASE WHEN bikesched_vacuum_is_held_back() THEN reads ELSE 0 END;
    RETURN NEXT;
END $$;
