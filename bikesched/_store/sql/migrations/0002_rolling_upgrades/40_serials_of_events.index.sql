CREATE INDEX bikesched_events_serials ON bikesched_events (topic, serial, id)
    WHERE serial IS NOT NULL;
