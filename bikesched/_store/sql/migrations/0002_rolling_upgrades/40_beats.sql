CREATE TABLE IF NOT EXISTS bikesched_beats (
    node_id uuid NOT NULL,
    number  bigint NOT NULL,
    at      timestamptz NOT NULL,
    backend integer NOT NULL,
    dead    boolean NOT NULL,
    PRIMARY KEY (node_id, number)
);
