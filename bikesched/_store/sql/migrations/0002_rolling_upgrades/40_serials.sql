ALTER TABLE bikesched_jobs ADD COLUMN IF NOT EXISTS serial numeric;
ALTER TABLE bikesched_events ADD COLUMN IF NOT EXISTS serial bigint, ADD COLUMN IF NOT EXISTS taken_serial bigint;

-- A sequence must have the owner of its table, and a superuser may be the one who upgrades.
CREATE SEQUENCE IF NOT EXISTS bikesched_serials;
DO $$ BEGIN
    EXECUTE format('ALTER SEQUENCE bikesched_serials OWNER TO %s',
                   (SELECT relowner::regrole FROM pg_class WHERE oid = 'bikesched_events'::regclass));
END $$;
ALTER SEQUENCE bikesched_serials OWNED BY bikesched_events.serial;
