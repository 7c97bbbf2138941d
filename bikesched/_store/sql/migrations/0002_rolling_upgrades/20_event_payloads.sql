CREATE TABLE IF NOT EXISTS bikesched_event_payloads (
    event_id uuid PRIMARY KEY,
    payload  text NOT NULL
);

ALTER TABLE bikesched_event_payloads ALTER payload SET STORAGE EXTERNAL;
