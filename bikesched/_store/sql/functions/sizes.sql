-- Bounding batches in bytes. Only large values are counted, so that small ones never wait behind them.

CREATE OR REPLACE FUNCTION bikesched_batch_bytes() RETURNS integer IMMUTABLE RETURN 8 * 1024 * 1024;

CREATE OR REPLACE FUNCTION bikesched_is_large(bytes bigint) RETURNS boolean IMMUTABLE RETURN bytes > 32 * 1024;

-- The jobs that a batch must leave out: it takes large ones in the order given, until it is full.
CREATE OR REPLACE FUNCTION bikesched_overflow(ids uuid[], sizes bigint[])
RETURNS uuid[] LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT id FROM (
            SELECT id, sum(size) OVER (ORDER BY n) - size AS bytes_before
            FROM unnest(ids, sizes) WITH ORDINALITY AS given (id, size, n) WHERE bikesched_is_large(size)) large
        WHERE bytes_before >= bikesched_batch_bytes());
END $$;
