-- What jobs emit.

-- One stream of one job. Its rows in the next two tables are added or deleted under this row's lock, except that
-- verdicts are added without it. See functions/streams.sql. A row with an empty name is no stream: its `last` and
-- `expired` are the highest of the streams that the job's restarts have deleted.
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
