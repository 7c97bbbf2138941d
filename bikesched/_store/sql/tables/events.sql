-- Events, the steps that wait for them, and the inbox through which the two meet.

CREATE TABLE bikesched_events (
    id                 uuid PRIMARY KEY,
    published_at       timestamptz NOT NULL,
    expires_at         timestamptz NOT NULL,
    taken_at           timestamptz,           -- when a job first took it
    topic              bytea NOT NULL,        -- the digest of name and key
    name               text COLLATE "C" NOT NULL,
    key                text COLLATE "C" NOT NULL,
    payload            text NOT NULL,
    reference          text COLLATE "C",
    idempotency_key    text,
    idempotency_digest bytea,
    serial             bigint,                -- see bikesched_serials
    taken_serial       bigint
) WITH (fillfactor = 50);                     -- with room on its page, setting taken_at touches no index

-- Tells which came first of a job's creation and an event's publication or taking, also if the clock has stepped
-- between them. Each statement takes one number. Rows of version 1 have none.
CREATE SEQUENCE bikesched_serials OWNED BY bikesched_events.serial;

CREATE INDEX bikesched_events_serials ON bikesched_events (topic, serial, id) WHERE serial IS NOT NULL;
CREATE INDEX bikesched_events_times ON bikesched_events (topic, published_at, id);
CREATE INDEX bikesched_events_expiry ON bikesched_events (expires_at);
-- On an expression, so that the planner never picks this index to find one topic's oldest event.
CREATE INDEX bikesched_events_age ON bikesched_events ((published_at AT TIME ZONE 'UTC'));
CREATE UNIQUE INDEX bikesched_events_idempotency ON bikesched_events (idempotency_digest)
    WHERE idempotency_digest IS NOT NULL;
-- Without this index, a search by name or by key alone would read every event.
CREATE INDEX bikesched_events_names ON bikesched_events (name, published_at);
CREATE INDEX bikesched_events_references ON bikesched_events (reference) WHERE reference IS NOT NULL;

-- The payloads of large events that steps have taken. A step that took a small event has its own copy in `result`.
-- A row outlives its event for as long as such a step remains.
CREATE TABLE bikesched_event_payloads (
    event_id uuid PRIMARY KEY,
    payload  text NOT NULL
);

-- The inbox waits for the copy. It stays compressed if the event is, and otherwise trying again would only take time.
ALTER TABLE bikesched_event_payloads ALTER payload SET STORAGE EXTERNAL;

-- Finds the steps that wait for an event's topic.
CREATE TABLE bikesched_waits (
    topic  bytea NOT NULL,
    job_id uuid NOT NULL,
    step   text COLLATE "C" NOT NULL,
    PRIMARY KEY (topic, job_id, step)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);

-- The events that a job took before its latest restart, which deleted the steps that said so.
CREATE TABLE bikesched_events_taken_earlier (
    job_id   uuid NOT NULL,
    event_id uuid NOT NULL,
    PRIMARY KEY (job_id, event_id)
);

-- Follow-up work that a node does after the commit that added it. When two transactions race, such as a publish and a
-- wait, both append here without locking, so whichever commits last is seen together with the other.
CREATE TABLE bikesched_inbox (
    id     bigint GENERATED ALWAYS AS IDENTITY (CACHE 100),
    kind   text NOT NULL,  -- see bikesched_process_inbox
    digest bytea,
    job_id uuid,
    name   text,
    changed_in xid8 NOT NULL DEFAULT pg_current_xact_id(),  -- the transaction that added it
    put_off boolean,       -- it has met a lock, and went back into the inbox
    PRIMARY KEY (changed_in, id)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000, vacuum_truncate = false);
