-- Recurring jobs.

CREATE TABLE bikesched_recurrences (
    id           text COLLATE "C" PRIMARY KEY,
    revision     uuid NOT NULL DEFAULT gen_random_uuid(),

    -- What was declared.
    rule         text NOT NULL,
    description  text NOT NULL,
    delay        double precision,                -- of a rule that counts from the end of an occurrence
    missed       text NOT NULL,
    first_at     timestamptz,
    until        timestamptz,
    max_count    integer,
    declared_by  uuid[],                          -- the nodes that have it on a handler; NULL if it was set at run time

    -- Copied to each of its jobs.
    name         text COLLATE "C" NOT NULL,
    payload      text NOT NULL,
    queue        text,
    priority     integer,
    attempts     integer,
    run_timeout  double precision,
    reference    text,
    group_key    text,
    start_within double precision,
    metadata     text,

    -- Its current state.
    next_at      timestamptz,                     -- NULL once it is finished
    remaining    integer,                         -- of max_count; negative if that was lowered too late
    requested_at timestamptz,                     -- when run_now asked for an extra occurrence
    requests     uuid[] NOT NULL DEFAULT '{}',    -- ids of the latest calls, so that a resent one is ignored
    paused       boolean NOT NULL DEFAULT false,
    deleted      boolean NOT NULL DEFAULT false,  -- it stays until its occurrence ends, in case its id is set again
    job_id       uuid,                            -- its live occurrence
    last_job_id  uuid,
    last_due_at  timestamptz,
    count        bigint NOT NULL DEFAULT 0,
    error        text,
    due_at       timestamptz GENERATED ALWAYS AS (
        CASE WHEN job_id IS NULL THEN least(requested_at, CASE WHEN NOT paused THEN next_at END) END) STORED,
    changed_by   text,                            -- who last changed what is declared
    changed_at   timestamptz,
    paused_by    text,
    paused_at    timestamptz,
    changed_in   xid8                             -- the last transaction that changed it: see functions/bookmarks.sql
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);

CREATE INDEX bikesched_recurrences_due ON bikesched_recurrences (due_at) WHERE due_at IS NOT NULL;
CREATE INDEX bikesched_recurrences_changes ON bikesched_recurrences (changed_in) WHERE due_at IS NOT NULL;
