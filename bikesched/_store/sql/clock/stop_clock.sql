-- Microseconds since 1970. Each reading moves it on by one, so that what happens later is still stamped later.
-- A sequence, because every transaction sees its value at once.
CREATE SEQUENCE IF NOT EXISTS bikesched_test_clock;
GRANT USAGE, SELECT ON SEQUENCE bikesched_test_clock TO PUBLIC;
SELECT setval('bikesched_test_clock', (extract(epoch FROM clock_timestamp()) * 1e6)::bigint);

CREATE OR REPLACE FUNCTION bikesched_now() RETURNS timestamptz
RETURN timestamptz 'epoch' + interval '1 microsecond' * CASE
    WHEN current_setting('transaction_read_only')::boolean THEN (SELECT last_value FROM bikesched_test_clock)
    ELSE nextval('bikesched_test_clock') END;
