-- The steps of jobs, and their attempts.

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
    own_fallback_key boolean,                 -- set when its fallback begins: whether that has a key of its own
    first_sequence integer,                   -- its sequence before a retry first reopened it: the handler's order
    PRIMARY KEY (job_id, name)
);

CREATE UNIQUE INDEX bikesched_steps_events ON bikesched_steps (event_id, job_id) WHERE event_id IS NOT NULL;
CREATE INDEX bikesched_steps_failing ON bikesched_steps (started_at) WHERE error IS NOT NULL AND ended_at IS NULL;

-- Since when a step, or with an empty name a handler, has raised nothing but RetryAfter.
CREATE TABLE bikesched_retry_afters (
    job_id   uuid NOT NULL,
    step     text COLLATE "C" NOT NULL,
    since    timestamptz NOT NULL,
    attempt  integer NOT NULL,
    progress integer NOT NULL,
    PRIMARY KEY (job_id, step)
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

-- A row of the plan for a retry by hand: see functions/retry_plan.sql.
CREATE TYPE bikesched_retry_change AS (
    root uuid, job_id uuid, step text, kind text, sequence integer, action text, reason text, generation integer,
    new_key boolean, undo_first boolean
);
