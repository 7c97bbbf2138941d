-- Finishes the last runs and claims the next, in one commit. The outer joins make them happen in that order.
SELECT claimed.*, finished.lost, finished.overruled, finished.skipped
FROM bikesched_finish($1, $2, $3, $4, $5, $6) finished
LEFT JOIN bikesched_pass_permits($13) ON true
LEFT JOIN bikesched_claim($1, $7, $8, $9, $10, $11, $12, $14, $15, $16) claimed ON true
