-- What operators see and do.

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
