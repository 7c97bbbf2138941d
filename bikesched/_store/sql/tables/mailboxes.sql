-- Messages, and the jobs that hold their mailboxes.

-- A message is unread until a step takes it, and copies its payload. See functions/mailbox.sql.
CREATE TABLE bikesched_messages (
    id                 uuid PRIMARY KEY,
    position           bigint GENERATED ALWAYS AS IDENTITY,  -- the order of taking
    ordinal            bigint NOT NULL,   -- one more than that of the unread message before it, to estimate their count
    sent_at            timestamptz NOT NULL,
    resent_until       timestamptz,       -- its sender may send it again until then, after a lost answer
    ttl_ends_at        timestamptz NOT NULL,
    expires_at         timestamptz,       -- when retention next looks at it
    taken_at           timestamptz,
    taken_by           uuid,
    outlasts           uuid,              -- its mailbox's holder, if that was failing or cancelled when it was sent
    has_ttl            boolean NOT NULL,  -- otherwise it outlives ttl_ends_at while a job holds its mailbox
    address            bytea NOT NULL,    -- the digest of mailbox and key
    mailbox            text COLLATE "C" NOT NULL,
    key                text COLLATE "C" NOT NULL,
    step               text COLLATE "C",  -- that took it
    idempotency_digest bytea,
    start              jsonb,             -- the name and options of the job that it can start
    start_payload      text,
    payload            text               -- NULL once only its idempotency key is kept
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);

CREATE INDEX bikesched_messages_unread ON bikesched_messages (address, position) WHERE taken_at IS NULL;
CREATE INDEX bikesched_messages_expiry ON bikesched_messages (expires_at) WHERE expires_at IS NOT NULL;
CREATE UNIQUE INDEX bikesched_messages_idempotency ON bikesched_messages (idempotency_digest)
    WHERE idempotency_digest IS NOT NULL;
CREATE INDEX bikesched_messages_kept_keys ON bikesched_messages (taken_at) WHERE expires_at IS NULL;

-- No unread message of the address has a lower position, so a scan from here passes few dead index entries.
CREATE TABLE bikesched_mailbox_cursors (
    address  bytea PRIMARY KEY,
    position bigint NOT NULL
) WITH (fillfactor = 70);

-- The jobs that hold a mailbox and key, or held it. See functions/mailbox_holders.sql.
CREATE TABLE bikesched_mailbox_holders (
    job_id      uuid NOT NULL,
    number      bigint GENERATED ALWAYS AS IDENTITY,  -- orders the holders of an address
    since       timestamptz NOT NULL,
    ended_at    timestamptz,
    first_taken bigint,                          -- the position of the first message that it took
    left_unread bigint,                          -- the messages up to this position start no successor
    started     boolean NOT NULL,                -- a message started it
    superseded  boolean NOT NULL DEFAULT false,  -- it has ended, and a later job has taken a message
    address     bytea NOT NULL,
    mailbox     text COLLATE "C" NOT NULL,
    key         text COLLATE "C" NOT NULL,
    PRIMARY KEY (job_id, address)
);

CREATE INDEX bikesched_mailbox_holders_current ON bikesched_mailbox_holders (address, number) WHERE NOT superseded;
-- Of two senders that start a job at once, this makes one wait for the other.
CREATE UNIQUE INDEX bikesched_mailbox_holders_started ON bikesched_mailbox_holders (address)
    WHERE started AND ended_at IS NULL;

-- The last message that a run took before it crashed. See functions/mailbox_doubts.sql.
CREATE TABLE bikesched_doubted_takes (
    job_id     uuid NOT NULL,
    message_id uuid NOT NULL,
    seen       boolean NOT NULL DEFAULT false,  -- a later run has handed it to the handler
    PRIMARY KEY (job_id, message_id)
);
