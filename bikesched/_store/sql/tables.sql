-- Today's tables, each followed by its indexes. The files in functions/ hold every change of a job's state, each
-- written once, for one job or a thousand:
--
--   insert_jobs ──> scheduled ──claim──> running ──finish──> end ──> succeeded, failed, cancelled, compensation_failed
--                      ^                    │ │                                        │
--                      ├──────enqueue───────┘ └──> waiting ───────wake───────┐         │
--                      └─────────────────────────────────────────────────────┴──retry──┘
--
-- Stored values are text, not jsonb, which would refuse NUL and NaN and reorder keys.
--
-- Joins to these tables are written `id = ANY (ARRAY[x])`. With `id = x` the planner may walk a whole index while a
-- table is tiny, and keep that plan after it has grown. For the same reason a lookup by id tests `node_id`,
-- `awaiting` or `ended_at`, which no index holds, and not `state`. An index's second column is joined with
-- `BETWEEN x AND x`, since before PostgreSQL 17 `= ANY` may there be tested row by row.

CREATE TABLE bikesched_jobs (
    id              uuid PRIMARY KEY,
    created_at      timestamptz NOT NULL,
    run_at          timestamptz,                 -- when it is due; NULL while it waits with no deadline
    started_at      timestamptz,                 -- of the latest run
    ended_at        timestamptz,
    priority        integer NOT NULL,
    attempt         integer NOT NULL DEFAULT 1,
    run             integer NOT NULL DEFAULT 0,  -- counts claims; a write must name the current number (the fence)
    begun           integer NOT NULL DEFAULT 0,  -- finished runs, not counting those released before they started
    crashes         integer NOT NULL DEFAULT 0,  -- node crashes under it since a run of it last ended; see crashes.sql
    node_id         uuid,                        -- set exactly while it is running
    state           text COLLATE "C" NOT NULL,
    name            text COLLATE "C" NOT NULL,
    queue           text COLLATE "C" NOT NULL,
    result          text,

    -- What a job that is not running waits for.
    lane            text COLLATE "C",            -- a free slot: set exactly while the job can be claimed
    wake_at         timestamptz,                 -- a timer
    gate            text COLLATE "C",            -- a permit from its 'map', its 'unique' key or its 'group'; or its group's 'rate'
    awaiting        text[],                      -- these steps: set exactly while it is waiting

    -- A job that has failed or been cancelled is first unwound (its steps are compensated), and then ends.
    ending          text,                        -- why it is being unwound: 'failed' or 'cancelled'
    error           jsonb,
    cancel_reason   text,
    compensate      boolean NOT NULL DEFAULT true,

    max_attempts    integer,                     -- NULL: the handler's
    run_timeout     double precision,            -- NULL: the handler's
    start_by        timestamptz,                 -- the start_within deadline; cleared after a run that may have started
    idempotency_key text,
    reference       text COLLATE "C",
    group_key       text,
    group_digest    bytea,
    unique_digest   bytea,
    debounced       boolean,
    stand_in        boolean,                     -- a duplicate by unique key, whose id no caller was given
    parent_id       uuid,
    parent_step     text COLLATE "C",
    position        integer,
    detached        boolean,
    recurrence_id   text,
    occurrence      jsonb,
    metadata        text,
    progress        text,
    watched         boolean,                     -- a client waits for its result
    history         interval,                    -- how long its changes of state are kept
    payload         text NOT NULL,               -- after most others, so that an update's WAL record leaves it out

    -- For a job that is suspected of crashing nodes.
    cohort          integer,                     -- how many suspects may share a node with it
    blame           integer,                     -- the evidence against it since its last recorded step

    -- How far its handler has come. See _run/mark.py.
    mark            text[],                      -- the steps that a replay must reach before it does anything new
    mark_sequence   integer,                     -- a step with a higher sequence was recorded after the mark was set
    divergence      text,                        -- why it is held; it counts only while the job is waiting
    changes_accepted boolean,                    -- new steps may run before the mark

    -- The last transaction that gave it a timer, made it wait for or hold a permit, or claimed it under a limit. Every
    -- such change must set this: see functions/bookmarks.sql. It stays NULL for a plain job.
    changed_in      xid8,

    ended_by        text[],                      -- the steps whose failures ended it, which a retry by hand reopens
    cut_short       boolean,                     -- a step was stopped in mid-call, and may have had an unrecorded effect

    mark_detail     text,                        -- JSON: see _run/mark_detail.py
    interrupted     boolean,                     -- its next step may have begun, so job.patched must not rename it
    after_failure   text[],                      -- the steps that it came to because of those in `ended_by`
    holds_mailbox   boolean,                     -- it has rows in bikesched_mailbox_holders
    restarts        integer,                     -- NULL: none
    new_attempt     boolean,                     -- its next run is not its first, but rates count it: see limits.sql
    debounce_limit  double precision,            -- the seconds from `created_at` by which a debounce must end
    serial          bigint,                      -- see bikesched_serials
    at_risk         text                         -- JSON: see _run/renames.py
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);

-- A job's sort key in its lane: highest priority, then due time, then id, as one value that sorts bytewise. Timestamps
-- are signed and count from 2000, so earlier ones are raised to that. With no id, it is the lowest key of that priority
-- and time.
-- This function and the next are defined here because indexes are built on them.
CREATE FUNCTION bikesched_sort_key(
    priority integer, run_at timestamptz, id uuid DEFAULT '00000000-0000-0000-0000-000000000000'
) RETURNS bytea
IMMUTABLE RETURN int4send(priority # 2147483647)
    || timestamptz_send(greatest(run_at, timestamptz '2000-01-01 00:00Z')) || uuid_send(id);

-- A child's status as its waiting parent sees it. 'held' means that a map's parallelism has not let it start yet.
CREATE FUNCTION bikesched_child_status(state text, gate text, detached boolean) RETURNS text
IMMUTABLE RETURN CASE
    WHEN state = 'succeeded' THEN 'succeeded'
    WHEN state NOT IN ('scheduled', 'running', 'waiting') THEN 'unsuccessful'
    WHEN gate = 'map' THEN 'held'
    WHEN detached THEN 'detached'
    ELSE 'live' END;

CREATE INDEX bikesched_jobs_claimable ON bikesched_jobs (lane, bikesched_sort_key(priority, run_at, id))
    WHERE lane IS NOT NULL;
-- Read bucket by bucket. A bucket is the jobs of one state, name and queue.
CREATE INDEX bikesched_jobs_shelves ON bikesched_jobs (state, name, queue, created_at);
CREATE INDEX bikesched_jobs_wake_times ON bikesched_jobs (wake_at, id) WHERE wake_at IS NOT NULL;
CREATE INDEX bikesched_jobs_references ON bikesched_jobs (reference) WHERE reference IS NOT NULL;
CREATE INDEX bikesched_jobs_groups ON bikesched_jobs (group_digest, gate, run_at, created_at, id)
    WHERE group_digest IS NOT NULL AND ended_at IS NULL;
CREATE INDEX bikesched_jobs_due_in_groups ON bikesched_jobs (group_digest, run_at)
    WHERE gate = 'group' AND wake_at IS DISTINCT FROM run_at;
CREATE INDEX bikesched_jobs_unique_changes ON bikesched_jobs (unique_digest, changed_in)
    WHERE unique_digest IS NOT NULL AND ended_at IS NULL;
CREATE INDEX bikesched_jobs_child_changes ON bikesched_jobs
    (parent_id, parent_step, bikesched_child_status(state, gate, detached), changed_in, position)
    WHERE parent_id IS NOT NULL;
CREATE INDEX bikesched_jobs_held_children ON bikesched_jobs (parent_id, parent_step, position) WHERE gate = 'map';
-- These find what has changed since a bookmark.
CREATE INDEX bikesched_jobs_timer_changes ON bikesched_jobs (changed_in)
    WHERE wake_at IS NOT NULL AND changed_in IS NOT NULL;
CREATE INDEX bikesched_jobs_group_changes ON bikesched_jobs (group_digest, changed_in)
    WHERE group_digest IS NOT NULL AND ended_at IS NULL AND changed_in IS NOT NULL;
CREATE INDEX bikesched_jobs_running_changes ON bikesched_jobs (name, changed_in)
    WHERE node_id IS NOT NULL AND changed_in IS NOT NULL;
CREATE INDEX bikesched_jobs_diverged ON bikesched_jobs (name) WHERE divergence IS NOT NULL AND awaiting IS NOT NULL;

-- An opaque id for the cause of an error. Ids, counts, times, addresses and the values that asyncpg and PostgreSQL quote
-- do not change it, but a status or an error code does. It is defined here because an index is built on it.
CREATE FUNCTION bikesched_error_cause(error jsonb) RETURNS bigint LANGUAGE plpgsql IMMUTABLE STRICT AS $$
DECLARE
    message text COLLATE "C" := lower(split_part(left(error->>'message', 1000), E'\n', 1) COLLATE "C");
    kind text COLLATE "C" := error->>'type';
BEGIN
    message := split_part(split_part(split_part(split_part(split_part(coalesce(message, ''),
        ' argument $', 1), ' syntax for type ', 1), ' value for enum ', 1), ')=(', 1), 'failing row contains', 1);
    RETURN hashtextextended(concat_ws(' ', kind, substring(lower(kind) || ': ' || message FROM
        '(?:(?:http[\w/.]*|smtp\w*|status\w*|(?:api|response|server|client)error|returned|answered|responded|with)\W{1,4}'
        '|error |[(\[])[345]\d\d\M'),
        substring(message FROM '(?:errno|(?:exit|error)[ _](?:code|status))\W{1,4}\d+|sqlstate\W{1,4}\w{5}'
                               '|code\W{1,4}[a-z]?\d{1,4}\M'),
        left(regexp_replace(message, '[-\w.+]+@[-\w.]+|[-\w]*\d(?:[-\w]|[.,:+]\d)*', '#', 'g'), 300)), 0);
END $$;

-- For operators' filters. A job with no error, group or recurrence is in none of these.
CREATE INDEX bikesched_jobs_causes ON bikesched_jobs (bikesched_error_cause(error), state, created_at)
    WHERE error IS NOT NULL AND ended_at IS NOT NULL;
CREATE INDEX bikesched_jobs_failing ON bikesched_jobs (created_at) WHERE error IS NOT NULL AND ended_at IS NULL;
CREATE INDEX bikesched_jobs_by_group ON bikesched_jobs (hashtextextended(group_key, 0), state, created_at)
    WHERE group_key IS NOT NULL;
CREATE INDEX bikesched_jobs_by_recurrence ON bikesched_jobs (hashtextextended(recurrence_id, 0), state, created_at)
    WHERE recurrence_id IS NOT NULL;

-- The columns of a job that say what depends on its end: a client, a parent, a group, a unique key or a recurrence.
CREATE TYPE bikesched_ties AS (
    id uuid, watched boolean, parent_id uuid, parent_step text, group_digest bytea, unique_digest bytea,
    recurrence_id text
);

-- A table of its own, so that updating a job does not also write to this unique index.
CREATE TABLE bikesched_idempotency_keys (
    digest bytea PRIMARY KEY,
    job_id uuid NOT NULL,
    merged boolean  -- its own job was merged into this one by a unique key
);

CREATE INDEX bikesched_idempotency_keys_merged ON bikesched_idempotency_keys (job_id) WHERE merged;

CREATE TABLE bikesched_steps (
    job_id      uuid NOT NULL,
    started_at  timestamptz NOT NULL,
    ended_at    timestamptz,
    revision    integer NOT NULL,             -- rises with each write, so that a resent write is ignored
    sequence    integer NOT NULL,             -- the order of the job's writes, which compensation reverses
    attempts    integer NOT NULL,
    generation  integer NOT NULL DEFAULT 0,   -- manual retries that reset it; part of its idempotency key
    name        text COLLATE "C" NOT NULL,
    kind        text NOT NULL,
    state       text NOT NULL,                -- waiting, due, succeeded, failed or timed_out
    result      text,
    error       jsonb,
    compensable boolean,                      -- unwinding has to undo it, or to find out whether it must
    wave        integer,                      -- the order in which concurrent steps' outcomes reached the handler

    -- Only for steps that wait.
    wake_at     timestamptz,
    deadline    timestamptz,
    since       timestamptz,
    events      jsonb,                        -- [[label, name, key], ...], with a further `true` for a mailbox
    topics      bytea[],                      -- their digests, in that order
    event_id    uuid,                         -- the event that it took
    label       text,                         -- and which of `events` that was
    seen        uuid[],                       -- the events that have woken a poll step, or the message that it took
    children    jsonb,                        -- {step, count, parallelism, tolerant, owned}

    unknown_calls jsonb,                      -- see bikesched_unknown_calls
    first_sequence integer,                   -- its sequence before a retry first reopened it: the handler's order
    PRIMARY KEY (job_id, name)
);

CREATE UNIQUE INDEX bikesched_steps_taken ON bikesched_steps (job_id, event_id) WHERE event_id IS NOT NULL;
CREATE INDEX bikesched_steps_failing ON bikesched_steps (started_at) WHERE error IS NOT NULL AND ended_at IS NULL;
-- On an expression, so that the planner never picks this index to check whether one job has taken an event.
CREATE INDEX bikesched_steps_by_event ON bikesched_steps (uuid_send(event_id)) WHERE event_id IS NOT NULL;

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
CREATE INDEX bikesched_events_topics ON bikesched_events (topic, published_at);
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
    PRIMARY KEY (changed_in, id)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000, vacuum_truncate = false);

-- The options that the most recently started node declared for each job name. Producers may not have the handler, so
-- the options are stored here.
CREATE TABLE bikesched_handlers (
    name              text COLLATE "C" PRIMARY KEY,
    queue             text NOT NULL,
    priority          integer NOT NULL,
    concurrency       integer,
    rate_count        integer,
    rate_per          double precision,
    group_concurrency integer,
    group_rate_count  integer,
    group_rate_per    double precision,
    fair              boolean NOT NULL DEFAULT false
);

CREATE INDEX bikesched_handlers_fair ON bikesched_handlers (name) WHERE fair;
CREATE INDEX bikesched_handlers_limited ON bikesched_handlers (name)
    WHERE coalesce(concurrency, rate_count, group_rate_count) IS NOT NULL;

-- What has been taken from each rate: attempts of jobs, or costs of steps. See functions/rates.sql.
-- Times are steady: see bikesched_clock_offset.
CREATE TABLE bikesched_starts (
    digest     bytea NOT NULL,
    at         timestamptz NOT NULL,
    expires_at timestamptz NOT NULL,
    count      integer NOT NULL,
    total      bigint NOT NULL,
    PRIMARY KEY (digest, at, total)
);

CREATE INDEX bikesched_starts_expiry ON bikesched_starts (expires_at);

-- The limits that steps share, as the node that started last declares them. See functions/limit_room.sql.
CREATE TABLE bikesched_limits (
    name        text COLLATE "C" PRIMARY KEY,
    rate_count  integer,
    rate_per    double precision,
    concurrency integer,
    declared_by uuid
);

-- A limit, or one key's copy of it, for as long as it is in use.
CREATE TABLE bikesched_budgets (
    digest       bytea PRIMARY KEY,
    name         text COLLATE "C" NOT NULL,
    key          text,
    paused_until timestamptz,          -- in steady time
    ready_at     timestamptz,          -- when its lines may move, in steady time; NULL if none is blocked on it
    expires_at   timestamptz NOT NULL  -- when retention next looks whether it is still in use
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);

CREATE INDEX bikesched_budgets_names ON bikesched_budgets (name);
CREATE INDEX bikesched_budgets_ready ON bikesched_budgets (ready_at) WHERE ready_at IS NOT NULL;
CREATE INDEX bikesched_budgets_expiry ON bikesched_budgets (expires_at);

-- The places of a budget's concurrency that are taken. They belong to a node, and are free when it is dead.
CREATE TABLE bikesched_limit_holders (
    digest  bytea NOT NULL,
    node_id uuid NOT NULL,
    number  bigint NOT NULL,  -- given by the node
    places  integer NOT NULL,
    PRIMARY KEY (node_id, number, digest)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000, vacuum_truncate = false);

CREATE INDEX bikesched_limit_holders_budgets ON bikesched_limit_holders (digest);

-- The steps that wait for the same budgets. See functions/limit_lines.sql.
CREATE TABLE bikesched_limit_lines (
    id            bytea PRIMARY KEY,
    blocked_on    bytea NOT NULL,
    fair          boolean NOT NULL,
    costly        boolean NOT NULL,            -- some step of it has needed more than one of a budget
    turn          bigint GENERATED ALWAYS AS IDENTITY,
    first_arrival bigint NOT NULL,
    moves         integer NOT NULL DEFAULT 0,  -- how often its first step has gone to another budget
    budgets       bytea[] NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000, vacuum_truncate = false);

CREATE INDEX bikesched_limit_lines_turns ON bikesched_limit_lines (blocked_on, turn);
CREATE INDEX bikesched_limit_lines_arrivals ON bikesched_limit_lines (blocked_on, first_arrival) WHERE NOT fair;
CREATE INDEX bikesched_limit_lines_costly ON bikesched_limit_lines (turn) WHERE costly;

-- Finds the lines that need a budget, whichever they are blocked on.
CREATE TABLE bikesched_limit_line_budgets (
    digest bytea NOT NULL,
    line   bytea NOT NULL,
    PRIMARY KEY (digest, line)
);

-- The steps in those lines, with what each needs of its budgets.
CREATE TABLE bikesched_limit_queue (
    job_id  uuid NOT NULL,
    step    text COLLATE "C" NOT NULL,
    line    bytea NOT NULL,
    arrival bigint GENERATED BY DEFAULT AS IDENTITY,
    since   timestamptz NOT NULL,
    budgets bytea[] NOT NULL,
    costs   integer[] NOT NULL,
    places  integer[] NOT NULL,
    PRIMARY KEY (job_id, step)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);

CREATE INDEX bikesched_limit_queue_order ON bikesched_limit_queue (line, arrival);

-- The shares of budgets that are set aside for steps which have been woken.
CREATE TABLE bikesched_limit_promises (
    job_id  uuid NOT NULL,
    step    text COLLATE "C" NOT NULL,
    digest  bytea NOT NULL,
    arrival bigint NOT NULL,
    at      timestamptz NOT NULL,
    cost    integer NOT NULL,
    places  integer NOT NULL,
    kept    boolean NOT NULL,  -- the step is still in line, for another budget
    PRIMARY KEY (job_id, step, digest)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000, vacuum_truncate = false);

CREATE INDEX bikesched_limit_promises_budgets ON bikesched_limit_promises (digest);

-- Since when a step, or with an empty name a handler, has raised nothing but RetryAfter.
CREATE TABLE bikesched_retry_afters (
    job_id   uuid NOT NULL,
    step     text COLLATE "C" NOT NULL,
    since    timestamptz NOT NULL,
    attempt  integer NOT NULL,
    progress integer NOT NULL,
    PRIMARY KEY (job_id, step)
);

CREATE TABLE bikesched_paused_queues (
    queue     text COLLATE "C" PRIMARY KEY,
    until     timestamptz NOT NULL,
    paused_by text,
    paused_at timestamptz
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
    node_id uuid NOT NULL,
    name    text COLLATE "C" NOT NULL,
    at      timestamptz NOT NULL,
    digests jsonb NOT NULL,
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

-- What each node did between two heartbeats, for charts.
CREATE TABLE bikesched_activity (
    at           timestamptz NOT NULL,
    node_id      uuid NOT NULL,
    started      integer NOT NULL,
    succeeded    integer NOT NULL,
    failed       integer NOT NULL,           -- attempts
    queue_delay  double precision NOT NULL,  -- seconds, summed over those started
    failed_steps integer NOT NULL DEFAULT 0,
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

-- Waiters for a limit: the lanes that a name's concurrency or rate has held back. See functions/limit_waiters.sql. Rows
-- change only under the name's advisory lock.
CREATE TABLE bikesched_rivals (
    name       text COLLATE "C" NOT NULL,
    lane       text COLLATE "C" NOT NULL,
    head       bytea NOT NULL,  -- the lane's cursor
    offered_at timestamptz,  -- when another node left capacity for it; this expires, as its nodes may be busy or dead
    -- Each change writes all of a name's rows anew, so that neither a locked row nor a dead one is in a claim's way. A
    -- row with an empty lane keeps the newest revision when nothing waits.
    revision   bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (name, revision, lane)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000, vacuum_truncate = false);

-- The line in which the groups of fair names wait for their turns. See functions/fair_turns.sql.
CREATE TABLE bikesched_turns (
    lane         text COLLATE "C" NOT NULL,
    priority     integer NOT NULL,
    changed_in   xid8 NOT NULL DEFAULT pg_current_xact_id(),  -- the order of the line, which no step of the clock upsets
    number       bigint GENERATED ALWAYS AS IDENTITY (CACHE 100),
    group_digest bytea NOT NULL,
    group_lane   text COLLATE "C" NOT NULL,
    cursor       bytea NOT NULL,                              -- where the group's jobs begin
    since        timestamptz NOT NULL,
    PRIMARY KEY (lane, priority, changed_in, number)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 5000, vacuum_truncate = false);

CREATE INDEX bikesched_turns_groups ON bikesched_turns (group_lane, changed_in);

-- Job names whose group limits or fairness have changed. `queue` and `created_at` are the cursor of the pass that
-- applies the change to their scheduled jobs.
CREATE TABLE bikesched_regroupings (
    name       text COLLATE "C" PRIMARY KEY,
    stricter   boolean NOT NULL,  -- unused permits are revoked, and no job of this name first starts until then
    queue      text COLLATE "C" NOT NULL DEFAULT '',
    created_at timestamptz NOT NULL DEFAULT '-infinity',
    finding_groups boolean NOT NULL DEFAULT false  -- it is in the quick pass of functions/fair_backlogs.sql
);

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
    paused_at    timestamptz
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);

CREATE INDEX bikesched_recurrences_due ON bikesched_recurrences (due_at) WHERE due_at IS NOT NULL;

-- An operator's filter on jobs, sent as a JSON object. A NULL field matches every job.
CREATE TYPE bikesched_filter AS (
    ids uuid[], states text[], name text, queue text, reference text, parent uuid, search text, search_id uuid,
    created_after timestamptz, created_before timestamptz, error text, error_group text,
    group_key text, recurrence text, node text, event uuid
);

-- What operators did to each job, for its history. bikesched_clean_up deletes a job's rows with the job.
CREATE TABLE bikesched_actions (
    job_id  uuid NOT NULL,
    call_id uuid NOT NULL,  -- one call acts on a job once, also if a batch is sent twice
    at      timestamptz NOT NULL,
    action  text NOT NULL,
    actor   text NOT NULL,
    reason  text,
    PRIMARY KEY (job_id, call_id)
);

-- Every action of an operator, one row for each call. It outlives the jobs.
CREATE TABLE bikesched_audit (
    id      uuid PRIMARY KEY,  -- of the call, so that one that is sent twice counts once
    at      timestamptz NOT NULL,
    actor   text NOT NULL,
    action  text NOT NULL,
    kind    text NOT NULL,     -- what it acted on: jobs, queue, recurrence or event
    subject text,              -- its name or id; for jobs, their name if they share one
    detail  jsonb NOT NULL,
    reason  text,
    count   bigint NOT NULL,
    job_ids uuid[] NOT NULL    -- the first hundred
);

CREATE INDEX bikesched_audit_age ON bikesched_audit (at, id);
CREATE INDEX bikesched_audit_subjects ON bikesched_audit (subject, at);
CREATE INDEX bikesched_audit_actors ON bikesched_audit (actor, at);
CREATE INDEX bikesched_audit_kinds ON bikesched_audit (kind, at);

-- The jobs that an action was confirmed for, oldest first, in parts. Part 0 has the filter, and no jobs.
CREATE TABLE bikesched_selections (
    id      uuid NOT NULL,
    part    integer NOT NULL,
    at      timestamptz NOT NULL,
    action  text NOT NULL,
    filter  text,
    job_ids uuid[],
    PRIMARY KEY (id, part)
);

CREATE INDEX bikesched_selections_age ON bikesched_selections (at);

-- Jobs that are deleted once they have been undone, or once their parent is.
CREATE TABLE bikesched_deletions (
    job_id  uuid PRIMARY KEY,
    call_id uuid NOT NULL
);

-- The attempts of steps that bikesched_steps does not show: those of a step that failed at least once, and those from
-- before a manual retry.
CREATE TABLE bikesched_step_attempts (
    job_id     uuid NOT NULL,
    started_at timestamptz NOT NULL,
    ended_at   timestamptz NOT NULL,
    attempt    integer NOT NULL,
    step       text COLLATE "C" NOT NULL,
    kind       text NOT NULL,
    state      text NOT NULL,
    error      jsonb,  -- without its traceback
    PRIMARY KEY (job_id, step, started_at)
);

-- What all nodes did with the jobs of one name, by the minute.
CREATE TABLE bikesched_name_activity (
    name         text COLLATE "C" NOT NULL,
    at           timestamptz NOT NULL,
    started      bigint NOT NULL,
    succeeded    bigint NOT NULL,
    failed       bigint NOT NULL,            -- attempts of jobs
    failed_steps bigint NOT NULL,            -- attempts of steps
    queue_delay  double precision NOT NULL,  -- seconds, summed over those started
    run_times    jsonb NOT NULL,             -- {n: how many runs took about 2 ^ (n / 4) seconds}
    PRIMARY KEY (name, at)
) WITH (fillfactor = 70);

CREATE INDEX bikesched_name_activity_age ON bikesched_name_activity (at);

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

-- A row of the plan for a retry by hand: see functions/retry_plan.sql.
CREATE TYPE bikesched_retry_change AS (
    root uuid, job_id uuid, step text, kind text, sequence integer, action text, reason text, generation integer,
    new_key boolean, undo_first boolean
);

-- One stream of one job. Its rows in the next two tables are added or deleted under this row's lock, except that
-- verdicts are added without it. See functions/streams.sql.
CREATE TABLE bikesched_streams (
    job_id       uuid NOT NULL,
    last         bigint NOT NULL DEFAULT 0,   -- the position of its newest item or retraction
    count        bigint NOT NULL DEFAULT 0,   -- of the items that it holds
    expired      bigint NOT NULL DEFAULT 0,   -- the position up to which restarts have deleted old items
    restarted_at bigint NOT NULL DEFAULT 0,   -- what `last` was when the job last restarted
    run          integer NOT NULL DEFAULT 0,  -- the run and serial number of the newest chunk, so that a resent one
    serial       bigint NOT NULL DEFAULT 0,   -- is ignored
    keep         integer,
    name         text COLLATE "C" NOT NULL,
    open         jsonb NOT NULL DEFAULT '{}', -- {step: [run, attempt, position before its first item]}
    interrupted  jsonb NOT NULL DEFAULT '{}', -- {step: that position}, for items that stay until the step emits again
    PRIMARY KEY (job_id, name)
) WITH (fillfactor = 50);

-- A chunk of one step's consecutive items, or a retraction of its items.
CREATE TABLE bikesched_stream_items (
    job_id   uuid NOT NULL,
    position bigint NOT NULL,   -- of its last item
    at       timestamptz NOT NULL,
    retracts bigint,            -- the step's items after this position
    count    integer NOT NULL,
    stream   text COLLATE "C" NOT NULL,
    step     text COLLATE "C" NOT NULL,
    items    text,              -- a JSON array of the serializer's texts
    PRIMARY KEY (job_id, stream, position)
);

-- Whether an open attempt's items stay. A verdict is stored together with the step's record, and deleted once applied.
CREATE TABLE bikesched_stream_verdicts (
    job_id  uuid NOT NULL,
    run     integer NOT NULL,
    attempt integer NOT NULL,
    verdict text NOT NULL,  -- kept, interrupted or void
    stream  text COLLATE "C" NOT NULL,
    PRIMARY KEY (job_id, stream, run, attempt)
);

-- The newest row is the schema's version.
CREATE TABLE bikesched_migrations (
    version       integer PRIMARY KEY,
    at            timestamptz DEFAULT now(),
    oldest_client integer  -- the oldest version whose nodes can use this schema
);

-- Tells this installation from any other, so that a caller's connection to another database can be refused.
DO $$ BEGIN EXECUTE format('COMMENT ON TABLE bikesched_jobs IS %L', 'bikesched ' || gen_random_uuid()); END $$;
