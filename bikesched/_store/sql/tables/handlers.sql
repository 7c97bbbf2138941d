-- What decides when a due job may start: its handler's limits, its group's turn and its queue's pause.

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

CREATE TABLE bikesched_paused_queues (
    queue     text COLLATE "C" PRIMARY KEY,
    until     timestamptz NOT NULL,
    paused_by text,
    paused_at timestamptz
);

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
