-- Stores jobs of one lane and claims them, in one commit. The outer join makes that happen in this order.
-- They become due after the statement's start, so the claim looks from there.
SELECT claimed.*, holders,
       CASE WHEN claimed.cursors[1] IS NOT NULL THEN
           bikesched_notify_lane(bikesched_lane($6[1], $7[1], $8[1], 0, 0), claimed.cursors[1]) END
FROM bikesched_insert_jobs($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20,
                           $21, $22, $23, $24, $25, $26, quiet => true) holders
LEFT JOIN bikesched_claim(
    $27, $3, cardinality($4), ARRAY[bikesched_lane($6[1], $7[1], $8[1], 0, 0)],
    ARRAY[bikesched_sort_key($8[1], bikesched_now() - (clock_timestamp() - statement_timestamp()) - interval '1 ms')],
    $28, NULL
) claimed ON true
