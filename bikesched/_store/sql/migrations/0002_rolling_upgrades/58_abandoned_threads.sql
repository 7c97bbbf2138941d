CREATE TABLE IF NOT EXISTS bikesched_abandoned_threads (
    job_id  uuid NOT NULL,
    node_id uuid NOT NULL,
    step    text COLLATE "C" NOT NULL,
    call    text COLLATE "C" NOT NULL,
    PRIMARY KEY (job_id, node_id, step, call)
);
