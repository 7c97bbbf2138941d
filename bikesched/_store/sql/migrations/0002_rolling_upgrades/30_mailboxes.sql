ALTER TABLE bikesched_jobs
    ADD COLUMN IF NOT EXISTS holds_mailbox boolean,
    ADD COLUMN IF NOT EXISTS restarts integer;

CREATE TABLE IF NOT EXISTS bikesched_messages (
    id                 uuid PRIMARY KEY,
    position           bigint GENERATED ALWAYS AS IDENTITY,
    ordinal            bigint NOT NULL,
    sent_at            timestamptz NOT NULL,
    resent_until       timestamptz,
    ttl_ends_at        timestamptz NOT NULL,
    expires_at         timestamptz,
    taken_at           timestamptz,
    taken_by           uuid,
    outlasts           uuid,
    has_ttl            boolean NOT NULL,
    address            bytea NOT NULL,
    mailbox            text COLLATE "C" NOT NULL,
    key                text COLLATE "C" NOT NULL,
    step               text COLLATE "C",
    idempotency_digest bytea,
    start              jsonb,
    start_payload      text,
    payload            text
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);

CREATE INDEX IF NOT EXISTS bikesched_messages_unread ON bikesched_messages (address, position) WHERE taken_at IS NULL;
CREATE INDEX IF NOT EXISTS bikesched_messages_expiry ON bikesched_messages (expires_at) WHERE expires_at IS NOT NULL;
CREATE UNIQUE INDEX IF NOT EXISTS bikesched_messages_idempotency ON bikesched_messages (idempotency_digest)
    WHERE idempotency_digest IS NOT NULL;
CREATE INDEX IF NOT EXISTS bikesched_messages_kept_keys ON bikesched_messages (taken_at) WHERE expires_at IS NULL;

CREATE TABLE IF NOT EXISTS bikesched_mailbox_cursors (
    address  bytea PRIMARY KEY,
    position bigint NOT NULL
) WITH (fillfactor = 70);

CREATE TABLE IF NOT EXISTS bikesched_mailbox_holders (
    job_id      uuid NOT NULL,
    number      bigint GENERATED ALWAYS AS IDENTITY,
    since       timestamptz NOT NULL,
    ended_at    timestamptz,
    first_taken bigint,
    left_unread bigint,
    started     boolean NOT NULL,
    superseded  boolean NOT NULL DEFAULT false,
    address     bytea NOT NULL,
    mailbox     text COLLATE "C" NOT NULL,
    key         text COLLATE "C" NOT NULL,
    PRIMARY KEY (job_id, address)
);

CREATE INDEX IF NOT EXISTS bikesched_mailbox_holders_current ON bikesched_mailbox_holders (address, number) WHERE NOT superseded;

CREATE UNIQUE INDEX IF NOT EXISTS bikesched_mailbox_holders_started ON bikesched_mailbox_holders (address)
    WHERE started AND ended_at IS NULL;

CREATE TABLE IF NOT EXISTS bikesched_events_taken_earlier (
    job_id   uuid NOT NULL,
    event_id uuid NOT NULL,
    PRIMARY KEY (job_id, event_id)
);
