CREATE INDEX bikesched_idempotency_keys_merged ON bikesched_idempotency_keys (job_id) WHERE merged;
