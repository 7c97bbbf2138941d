-- Nodes, and what they keep for each other.

CREATE TABLE bikesched_nodes (
    id               uuid PRIMARY KEY,
    name             text NOT NULL,
    pid              integer NOT NULL,
    slots            integer NOT NULL,
    running          integer NOT NULL,
    queues           text[],
    handlers         text[] NOT NULL,
    started_at       timestamptz NOT NULL,
    seen_at          timestamptz NOT NULL,
    expires_at       timestamptz NOT NULL,
    retention        double precision,  -- seconds; NULL: for ever
    failed_retention double precision,
    dead             boolean NOT NULL DEFAULT false,
    stopped          boolean NOT NULL DEFAULT false,  -- it shut down cleanly; the row stays for its retention settings
    schema_version   integer,                         -- of its release; NULL for version 1
    role             text,                            -- that it logs in as
    stalled_by       uuid,                            -- the job that has blocked its event loop for stall_timeout
    stalled_at       text,                            -- and the line of code
    interrupted      uuid[]                           -- the jobs that it was running when it was found dead
);

-- Digests of the string literals in each node's handlers, which a job keeps if that node crashes: see _run/renames.py.
CREATE TABLE bikesched_literals (
    node_id     uuid NOT NULL,
    name        text COLLATE "C" NOT NULL,
    at          timestamptz NOT NULL,
    digests     jsonb NOT NULL,
    fingerprint text NOT NULL,  -- the short one: see _run/fingerprint.py
    PRIMARY KEY (node_id, name)
);

-- A node's newest row is its last heartbeat, or says that it is dead. Rows are added and never changed, so that no lock
-- can keep a node from beating or from being found dead. Its row in bikesched_nodes follows when it is free.
CREATE TABLE bikesched_beats (
    node_id uuid NOT NULL,
    number  bigint NOT NULL,
    at      timestamptz NOT NULL,
    backend integer NOT NULL,  -- the server process that wrote it
    dead    boolean NOT NULL,
    PRIMARY KEY (node_id, number)
);

-- The outcomes that a stopping node could not store because their jobs were locked. Recovery stores them later.
CREATE TABLE bikesched_parked_outcomes (
    job_id  uuid NOT NULL,
    run     integer NOT NULL,
    node_id uuid NOT NULL,
    name    text NOT NULL,
    result  text,  -- of a success
    other   text,  -- any other outcome, as bikesched_finish takes it
    PRIMARY KEY (job_id, run)
);

-- Where a scan may resume while vacuum is held back. See functions/bookmarks.sql.
CREATE TABLE bikesched_bookmarks (
    subject           bytea NOT NULL,        -- which scan
    version           bigint GENERATED ALWAYS AS IDENTITY,
    server_started_at timestamptz NOT NULL,
    unseen_from       xid8 NOT NULL,         -- the scan did not see this transaction or any later one,
    unseen            xid8[] NOT NULL,       -- nor these earlier ones
    job_ids           uuid[],                -- the jobs that it found

    -- For a scan in order, the sort key of the first row that it found.
    due_at            timestamptz,
    created_at        timestamptz,
    job_id            uuid,
    position          integer,
    PRIMARY KEY (subject, version)
);

-- The newest row says how often the database's clock has stepped, and how far in all. See functions/clock_steps.sql.
CREATE TABLE bikesched_clock_steps (
    number   bigint PRIMARY KEY,
    total    interval NOT NULL,
    steady   double precision NOT NULL,  -- when it was recorded, in the steady time of the node that did so
    set_back interval NOT NULL           -- the sum of the steps back alone
);
