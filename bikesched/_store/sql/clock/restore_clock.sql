CREATE OR REPLACE FUNCTION bikesched_now() RETURNS timestamptz RETURN clock_timestamp();
DROP SEQUENCE IF EXISTS bikesched_test_clock;
