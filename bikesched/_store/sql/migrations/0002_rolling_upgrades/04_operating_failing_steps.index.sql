CREATE INDEX bikesched_steps_failing ON bikesched_steps (started_at) WHERE error IS NOT NULL AND ended_at IS NULL;
