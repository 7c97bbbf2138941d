CREATE TABLE IF NOT EXISTS bikesched_event_payloads (
    event_id uuid PRIMARY KEY,
    payload  text NOT NULL
);
