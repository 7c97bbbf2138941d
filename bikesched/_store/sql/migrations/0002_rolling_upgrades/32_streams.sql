CREATE TABLE IF NOT EXISTS bikesched_streams (
    job_id       uuid NOT NULL,
    last         bigint NOT NULL DEFAULT 0,
    count        bigint NOT NULL DEFAULT 0,
    expired      bigint NOT NULL DEFAULT 0,
    restarted_at bigint NOT NULL DEFAULT 0,
    run          integer NOT NULL DEFAULT 0,
    serial       bigint NOT NULL DEFAULT 0,
    keep         integer,
    name         text COLLATE "C" NOT NULL,
    open         jsonb NOT NULL DEFAULT '{}',
    interrupted  jsonb NOT NULL DEFAULT '{}',
    PRIMARY KEY (job_id, name)
) WITH (fillfactor = 50);

CREATE TABLE IF NOT EXISTS bikesched_stream_items (
    job_id   uuid NOT NULL,
    position bigint NOT NULL,
    at       timestamptz NOT NULL,
    retracts bigint,
    count    integer NOT NULL,
    stream   text COLLATE "C" NOT NULL,
    step     text COLLATE "C" NOT NULL,
    items    text,
    PRIMARY KEY (job_id, stream, position)
);

CREATE TABLE IF NOT EXISTS bikesched_stream_verdicts (
    job_id  uuid NOT NULL,
    run     integer NOT NULL,
    attempt integer NOT NULL,
    verdict text NOT NULL,
    stream  text COLLATE "C" NOT NULL,
    PRIMARY KEY (job_id, stream, run, attempt)
);
