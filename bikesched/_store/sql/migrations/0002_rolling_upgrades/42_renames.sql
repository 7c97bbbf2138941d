ALTER TABLE bikesched_jobs ADD COLUMN IF NOT EXISTS at_risk text;

CREATE TABLE IF NOT EXISTS bikesched_literals (
    node_id     uuid NOT NULL,
    name        text COLLATE "C" NOT NULL,
    at          timestamptz NOT NULL,
    digests     jsonb NOT NULL,
    fingerprint text NOT NULL,
    PRIMARY KEY (node_id, name)
);
