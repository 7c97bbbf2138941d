CREATE TABLE IF NOT EXISTS bikesched_doubted_takes (
    job_id     uuid NOT NULL,
    message_id uuid NOT NULL,
    seen       boolean NOT NULL DEFAULT false,
    PRIMARY KEY (job_id, message_id)
);
