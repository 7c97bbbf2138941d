-- The states, names and queues that may have jobs past their retention, and that retention.
SELECT kept.state, bucket.name, bucket.queue, kept.seconds AS retention
FROM bikesched_retention() r,
     LATERAL (VALUES ('succeeded', r.keep), ('cancelled', r.keep), ('failed', r.keep_failed)) AS kept (state, seconds),
     bikesched_buckets(kept.state) bucket
WHERE kept.seconds IS NOT NULL AND bucket.oldest <= bikesched_after(bikesched_now(), -kept.seconds)
  AND (r.only_names IS NULL OR bucket.name = ANY (r.only_names))
