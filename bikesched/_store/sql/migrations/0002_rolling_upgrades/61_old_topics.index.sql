DROP INDEX bikesched_events_topics;
