CREATE INDEX bikesched_steps_by_event ON bikesched_steps (uuid_send(event_id)) WHERE event_id IS NOT NULL;
