CREATE INDEX bikesched_events_times ON bikesched_events (topic, published_at, id);
