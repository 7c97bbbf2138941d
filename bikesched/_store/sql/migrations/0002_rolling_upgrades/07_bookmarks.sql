ALTER TABLE bikesched_jobs ADD COLUMN IF NOT EXISTS changed_in xid8;
ALTER TABLE bikesched_inbox ADD COLUMN IF NOT EXISTS changed_in xid8 NOT NULL DEFAULT pg_current_xact_id(),
    ADD COLUMN IF NOT EXISTS put_off boolean,
    DROP CONSTRAINT bikesched_inbox_pkey, ADD PRIMARY KEY (changed_in, id);

CREATE TABLE IF NOT EXISTS bikesched_bookmarks (
    subject           bytea NOT NULL,
    version           bigint GENERATED ALWAYS AS IDENTITY,
    server_started_at timestamptz NOT NULL,
    unseen_from       xid8 NOT NULL,
    unseen            xid8[] NOT NULL,
    job_ids           uuid[],

    due_at            timestamptz,
    created_at        timestamptz,
    job_id            uuid,
    position          integer,
    PRIMARY KEY (subject, version)
);

CREATE TABLE IF NOT EXISTS bikesched_clock_steps (
    number   bigint PRIMARY KEY,
    total    interval NOT NULL,
    steady   double precision NOT NULL,
    set_back interval NOT NULL
);
