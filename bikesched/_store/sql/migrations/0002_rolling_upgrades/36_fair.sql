ALTER TABLE bikesched_handlers ADD COLUMN IF NOT EXISTS fair boolean NOT NULL DEFAULT false;
ALTER TABLE bikesched_regroupings ADD COLUMN IF NOT EXISTS finding_groups boolean NOT NULL DEFAULT false;
CREATE INDEX IF NOT EXISTS bikesched_handlers_fair ON bikesched_handlers (name) WHERE fair;

CREATE TABLE IF NOT EXISTS bikesched_turns (
    lane         text COLLATE "C" NOT NULL,
    priority     integer NOT NULL,
    changed_in   xid8 NOT NULL DEFAULT pg_current_xact_id(),
    number       bigint GENERATED ALWAYS AS IDENTITY (CACHE 100),
    group_digest bytea NOT NULL,
    group_lane   text COLLATE "C" NOT NULL,
    cursor       bytea NOT NULL,
    since        timestamptz NOT NULL,
    PRIMARY KEY (lane, priority, changed_in, number)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 5000, vacuum_truncate = false);

CREATE INDEX IF NOT EXISTS bikesched_turns_groups ON bikesched_turns (group_lane, changed_in);
