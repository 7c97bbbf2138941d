CREATE TABLE IF NOT EXISTS bikesched_limit_declarations (
    name    text COLLATE "C" NOT NULL,
    node_id uuid NOT NULL,
    largest integer NOT NULL,
    PRIMARY KEY (name, node_id)
);
