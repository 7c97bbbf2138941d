-- The states, names and queues that may have jobs past their retention, and that retention.
SELECT kept.state, shelf.name, shelf.queue, kept.seconds
FROM bikesched_retention() r,
     LATERAL (VALUES ('succeeded', r.keep), ('cancelled', r.keep), ('failed', r.keep_failed)) AS kept (state, seconds),
     bikesched_buckets(kept.state) shelf
WHERE kept.seconds IS NOT NULL AND shelf.oldest <= bikesched_after(bikesched_now(), -kept.seconds)
  AND (r.only_names IS NULL OR shelf.name = ANY (r.only_names))
