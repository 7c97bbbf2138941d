CREATE TABLE IF NOT EXISTS bikesched_parked_outcomes (
    job_id  uuid NOT NULL,
    run     integer NOT NULL,
    node_id uuid NOT NULL,
    name    text NOT NULL,
    result  text,
    other   text,
    PRIMARY KEY (job_id, run)
);
