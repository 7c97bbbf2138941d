-- Jobs. This folder has today's tables, and the files in functions/ hold every change of a job's state, each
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
    -- See bikesched_serials. The padding before a bigint varies, and would bring the payload back into WAL records.
    serial          numeric,
    at_risk         text,                        -- JSON: see _run/renames.py
    key_generation  integer                      -- its retries with new keys, for the key of a plain `def` handler
    -- An update that stays on its page logs only the columns that changed, so each page keeps room for that.
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000, fillfactor = 50);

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
CREATE INDEX bikesched_jobs_diverged ON bikesched_jobs (name, id) WHERE divergence IS NOT NULL AND awaiting IS NOT NULL;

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
