-- The states, names and queues that may have jobs past their retention.
SELECT kept.state, shelf.name, shelf.queue
FROM unnest($1::text[], $2::float8[]) AS kept (state, seconds), bikesched_shelves(kept.state) shelf
WHERE shelf.oldest <= bikesched_after(bikesched_now(), -kept.seconds)
