-- The tables of version 1. They are released, so this file never changes.

CREATE TABLE bikesched_jobs (
    id              uuid PRIMARY KEY,
    created_at      timestamptz NOT NULL,
    run_at          timestamptz,
    started_at      timestamptz,
    ended_at        timestamptz,
    priority        integer NOT NULL,
    attempt         integer NOT NULL DEFAULT 1,
    run             integer NOT NULL DEFAULT 0,
    begun           integer NOT NULL DEFAULT 0,
    crashes         integer NOT NULL DEFAULT 0,
    node_id         uuid,
    state           text COLLATE "C" NOT NULL,
    name            text COLLATE "C" NOT NULL,
    queue           text COLLATE "C" NOT NULL,
    result          text,

    lane            text COLLATE "C",
    wake_at         timestamptz,
    gate            text COLLATE "C",
    awaiting        text[],

    ending          text,
    error           jsonb,
    cancel_reason   text,
    compensate      boolean NOT NULL DEFAULT true,

    max_attempts    integer,
    run_timeout     double precision,
    start_by        timestamptz,
    idempotency_key text,
    reference       text COLLATE "C",
    group_key       text,
    group_digest    bytea,
    unique_digest   bytea,
    debounced       boolean,
    stand_in        boolean,
    parent_id       uuid,
    parent_step     text COLLATE "C",
    position        integer,
    detached        boolean,
    recurrence_id   text,
    occurrence      jsonb,
    metadata        text,
    progress        text,
    watched         boolean,
    history         interval,
    payload         text NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);

CREATE FUNCTION bikesched_place(
    priority integer, run_at timestamptz, id uuid DEFAULT '00000000-0000-0000-0000-000000000000'
) RETURNS bytea
IMMUTABLE RETURN int4send(priority # 2147483647)
    || timestamptz_send(greatest(run_at, timestamptz '2000-01-01 00:00Z')) || uuid_send(id);

CREATE FUNCTION bikesched_standing(state text, gate text, detached boolean) RETURNS text
IMMUTABLE RETURN CASE
    WHEN state = 'succeeded' THEN 'succeeded'
    WHEN state NOT IN ('scheduled', 'running', 'waiting') THEN 'unsuccessful'
    WHEN gate = 'map' THEN 'held'
    WHEN detached THEN 'detached'
    ELSE 'live' END;

CREATE INDEX bikesched_jobs_claimable ON bikesched_jobs (lane, bikesched_place(priority, run_at, id))
    WHERE lane IS NOT NULL;
CREATE INDEX bikesched_jobs_shelves ON bikesched_jobs (state, name, queue, created_at);
CREATE INDEX bikesched_jobs_timers ON bikesched_jobs (wake_at) WHERE wake_at IS NOT NULL;
CREATE INDEX bikesched_jobs_references ON bikesched_jobs (reference) WHERE reference IS NOT NULL;
CREATE INDEX bikesched_jobs_groups ON bikesched_jobs (group_digest, gate, run_at, created_at, id)
    WHERE group_digest IS NOT NULL AND ended_at IS NULL;
CREATE INDEX bikesched_jobs_unique ON bikesched_jobs (unique_digest)
    WHERE unique_digest IS NOT NULL AND ended_at IS NULL;
CREATE INDEX bikesched_jobs_children ON bikesched_jobs
    (parent_id, parent_step, bikesched_standing(state, gate, detached)) WHERE parent_id IS NOT NULL;
CREATE INDEX bikesched_jobs_held_children ON bikesched_jobs (parent_id, parent_step, position) WHERE gate = 'map';

CREATE TABLE bikesched_idempotency_keys (
    digest bytea PRIMARY KEY,
    job_id uuid NOT NULL
);

CREATE TABLE bikesched_steps (
    job_id      uuid NOT NULL,
    started_at  timestamptz NOT NULL,
    ended_at    timestamptz,
    revision    integer NOT NULL,
    sequence    integer NOT NULL,
    attempts    integer NOT NULL,
    generation  integer NOT NULL DEFAULT 0,
    name        text COLLATE "C" NOT NULL,
    kind        text NOT NULL,
    state       text NOT NULL,
    result      text,
    error       jsonb,
    compensable boolean,
    wave        integer,

    wake_at     timestamptz,
    deadline    timestamptz,
    since       timestamptz,
    events      jsonb,
    topics      bytea[],
    event_id    uuid,
    label       text,
    seen        uuid[],
    children    jsonb,
    PRIMARY KEY (job_id, name)
);

CREATE UNIQUE INDEX bikesched_steps_taken ON bikesched_steps (job_id, event_id) WHERE event_id IS NOT NULL;

CREATE TABLE bikesched_events (
    id                 uuid PRIMARY KEY,
    published_at       timestamptz NOT NULL,
    expires_at         timestamptz NOT NULL,
    taken_at           timestamptz,
    topic              bytea NOT NULL,
    name               text COLLATE "C" NOT NULL,
    key                text COLLATE "C" NOT NULL,
    payload            text NOT NULL,
    reference          text COLLATE "C",
    idempotency_key    text,
    idempotency_digest bytea
) WITH (fillfactor = 50);

CREATE INDEX bikesched_events_topics ON bikesched_events (topic, published_at);
CREATE INDEX bikesched_events_expiry ON bikesched_events (expires_at);

CREATE INDEX bikesched_events_age ON bikesched_events ((published_at AT TIME ZONE 'UTC'));
CREATE UNIQUE INDEX bikesched_events_idempotency ON bikesched_events (idempotency_digest)
    WHERE idempotency_digest IS NOT NULL;

CREATE TABLE bikesched_waits (
    topic  bytea NOT NULL,
    job_id uuid NOT NULL,
    step   text COLLATE "C" NOT NULL,
    PRIMARY KEY (topic, job_id, step)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);

CREATE TABLE bikesched_inbox (
    id     bigint GENERATED ALWAYS AS IDENTITY (CACHE 100) PRIMARY KEY,
    kind   text NOT NULL,
    digest bytea,
    job_id uuid,
    name   text
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000, vacuum_truncate = false);

CREATE TABLE bikesched_handlers (
    name              text COLLATE "C" PRIMARY KEY,
    queue             text NOT NULL,
    priority          integer NOT NULL,
    concurrency       integer,
    rate_count        integer,
    rate_per          double precision,
    group_concurrency integer,
    group_rate_count  integer,
    group_rate_per    double precision
);

CREATE TABLE bikesched_starts (
    digest     bytea NOT NULL,
    at         timestamptz NOT NULL,
    expires_at timestamptz NOT NULL,
    count      integer NOT NULL,
    total      bigint NOT NULL,
    PRIMARY KEY (digest, at, total)
);

CREATE INDEX bikesched_starts_expiry ON bikesched_starts (expires_at);

CREATE TABLE bikesched_paused_queues (
    queue text COLLATE "C" PRIMARY KEY,
    until timestamptz NOT NULL
);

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
    retention        double precision,
    failed_retention double precision,
    dead             boolean NOT NULL DEFAULT false,
    stopped          boolean NOT NULL DEFAULT false
);

CREATE TABLE bikesched_activity (
    at          timestamptz NOT NULL,
    node_id     uuid NOT NULL,
    started     integer NOT NULL,
    succeeded   integer NOT NULL,
    failed      integer NOT NULL,
    queue_delay double precision NOT NULL,
    PRIMARY KEY (at, node_id)
);

CREATE TABLE bikesched_history (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    job_id     uuid NOT NULL,
    at         timestamptz NOT NULL,
    expires_at timestamptz NOT NULL,
    state      text NOT NULL,
    attempt    integer NOT NULL,
    node_id    uuid,
    error      jsonb
);

CREATE INDEX bikesched_history_jobs ON bikesched_history (job_id);
CREATE INDEX bikesched_history_expiry ON bikesched_history (expires_at);

CREATE INDEX bikesched_handlers_limited ON bikesched_handlers (name)
    WHERE coalesce(concurrency, rate_count, group_rate_count) IS NOT NULL;

CREATE TYPE bikesched_ties AS (
    id uuid, watched boolean, parent_id uuid, parent_step text, group_digest bytea, unique_digest bytea,
    recurrence_id text
);

CREATE TABLE bikesched_rivals (
    name       text COLLATE "C" NOT NULL,
    lane       text COLLATE "C" NOT NULL,
    head       bytea NOT NULL,
    offered_at timestamptz,
    PRIMARY KEY (name, lane)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000, vacuum_truncate = false);

CREATE TABLE bikesched_regroupings (
    name       text COLLATE "C" PRIMARY KEY,
    stricter   boolean NOT NULL,
    queue      text COLLATE "C" NOT NULL DEFAULT '',
    created_at timestamptz NOT NULL DEFAULT '-infinity'
);

CREATE TABLE bikesched_recurrences (
    id           text COLLATE "C" PRIMARY KEY,
    revision     uuid NOT NULL DEFAULT gen_random_uuid(),

    rule         text NOT NULL,
    description  text NOT NULL,
    delay        double precision,
    missed       text NOT NULL,
    first_at     timestamptz,
    until        timestamptz,
    max_count    integer,
    declared_by  uuid[],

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

    next_at      timestamptz,
    remaining    integer,
    requested_at timestamptz,
    requests     uuid[] NOT NULL DEFAULT '{}',
    paused       boolean NOT NULL DEFAULT false,
    deleted      boolean NOT NULL DEFAULT false,
    job_id       uuid,
    last_job_id  uuid,
    last_due_at  timestamptz,
    count        bigint NOT NULL DEFAULT 0,
    error        text,
    due_at       timestamptz GENERATED ALWAYS AS (
        CASE WHEN job_id IS NULL THEN least(requested_at, CASE WHEN NOT paused THEN next_at END) END) STORED
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);

CREATE INDEX bikesched_recurrences_due ON bikesched_recurrences (due_at) WHERE due_at IS NOT NULL;

CREATE TYPE bikesched_filter AS (
    ids uuid[], states text[], name text, queue text, reference text, parent uuid, search text, search_id uuid,
    created_after timestamptz, created_before timestamptz, error text, error_group text
);

CREATE TABLE bikesched_actions (
    job_id  uuid NOT NULL,
    call_id uuid NOT NULL,
    at      timestamptz NOT NULL,
    action  text NOT NULL,
    actor   text NOT NULL,
    reason  text,
    PRIMARY KEY (job_id, call_id)
);

CREATE INDEX bikesched_events_names ON bikesched_events (name, published_at);

CREATE INDEX bikesched_events_references ON bikesched_events (reference) WHERE reference IS NOT NULL;

CREATE TABLE bikesched_migrations (version integer PRIMARY KEY, at timestamptz DEFAULT now());

DO $$ BEGIN EXECUTE format('COMMENT ON TABLE bikesched_jobs IS %L', 'bikesched ' || gen_random_uuid()); END $$;
