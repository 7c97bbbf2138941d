-- The threads that go on although their attempts are over. See functions/abandoned_threads.sql.
CREATE TABLE bikesched_abandoned_threads (
    job_id  uuid NOT NULL,
    node_id uuid NOT NULL,
    step    text COLLATE "C" NOT NULL,
    call    text COLLATE "C" NOT NULL,  -- 'function' or 'fallback'
    PRIMARY KEY (job_id, node_id, step, call)
);
