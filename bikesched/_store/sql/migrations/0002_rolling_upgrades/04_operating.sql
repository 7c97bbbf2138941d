CREATE OR REPLACE FUNCTION bikesched_error_cause(error jsonb) RETURNS bigint LANGUAGE plpgsql IMMUTABLE STRICT AS $$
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

CREATE TABLE IF NOT EXISTS bikesched_audit (
    id      uuid PRIMARY KEY,
    at      timestamptz NOT NULL,
    actor   text NOT NULL,
    action  text NOT NULL,
    kind    text NOT NULL,
    subject text,
    detail  jsonb NOT NULL,
    reason  text,
    count   bigint NOT NULL,
    job_ids uuid[] NOT NULL
);

CREATE INDEX IF NOT EXISTS bikesched_audit_age ON bikesched_audit (at, id);
CREATE INDEX IF NOT EXISTS bikesched_audit_subjects ON bikesched_audit (subject, at);
CREATE INDEX IF NOT EXISTS bikesched_audit_actors ON bikesched_audit (actor, at);
CREATE INDEX IF NOT EXISTS bikesched_audit_kinds ON bikesched_audit (kind, at);

CREATE TABLE IF NOT EXISTS bikesched_selections (
    id      uuid NOT NULL,
    part    integer NOT NULL,
    at      timestamptz NOT NULL,
    action  text NOT NULL,
    filter  text,
    job_ids uuid[],
    PRIMARY KEY (id, part)
);

CREATE INDEX IF NOT EXISTS bikesched_selections_age ON bikesched_selections (at);

CREATE TABLE IF NOT EXISTS bikesched_deletions (
    job_id  uuid PRIMARY KEY,
    call_id uuid NOT NULL
);

CREATE TABLE IF NOT EXISTS bikesched_step_attempts (
    job_id     uuid NOT NULL,
    started_at timestamptz NOT NULL,
    ended_at   timestamptz NOT NULL,
    attempt    integer NOT NULL,
    step       text COLLATE "C" NOT NULL,
    kind       text NOT NULL,
    state      text NOT NULL,
    error      jsonb,
    PRIMARY KEY (job_id, step, started_at)
);

CREATE TABLE IF NOT EXISTS bikesched_name_activity (
    name         text COLLATE "C" NOT NULL,
    at           timestamptz NOT NULL,
    started      bigint NOT NULL,
    succeeded    bigint NOT NULL,
    failed       bigint NOT NULL,
    failed_steps bigint NOT NULL,
    queue_delay  double precision NOT NULL,
    run_times    jsonb NOT NULL,
    PRIMARY KEY (name, at)
) WITH (fillfactor = 70);

CREATE INDEX IF NOT EXISTS bikesched_name_activity_age ON bikesched_name_activity (at);

ALTER TABLE bikesched_paused_queues
    ADD COLUMN IF NOT EXISTS paused_by text,
    ADD COLUMN IF NOT EXISTS paused_at timestamptz;
ALTER TABLE bikesched_nodes
    ADD COLUMN IF NOT EXISTS interrupted uuid[];
ALTER TABLE bikesched_activity
    ADD COLUMN IF NOT EXISTS failed_steps integer NOT NULL DEFAULT 0;
ALTER TABLE bikesched_recurrences
    ADD COLUMN IF NOT EXISTS changed_by text,
    ADD COLUMN IF NOT EXISTS changed_at timestamptz,
    ADD COLUMN IF NOT EXISTS paused_by text,
    ADD COLUMN IF NOT EXISTS paused_at timestamptz;

DO $$
BEGIN
    ALTER TYPE bikesched_filter
        ADD ATTRIBUTE group_key text, ADD ATTRIBUTE recurrence text, ADD ATTRIBUTE node text, ADD ATTRIBUTE event uuid;
EXCEPTION WHEN duplicate_column THEN  -- a type has no IF NOT EXISTS
END $$;
