
DECLARE
    target text := quote_ident(:schema);
    own_search_path text := current_setting('search_path');
    own_lock_timeout text := current_setting('lock_timeout');
    installed integer := 0;
    reached text;
BEGIN
    -- A process that builds an index concurrently holds this lock and waits for this statement, so do not wait for ever.
    SET LOCAL lock_timeout = '1min';
    PERFORM pg_advisory_xact_lock(:lock_key);
    IF to_regnamespace(target) IS NULL THEN
        EXECUTE 'CREATE SCHEMA ' || target;
    END IF;
    PERFORM set_config('search_path', target || ', pg_temp', true), set_config('lock_timeout', :lock_timeout, true);
    IF to_regclass(target || '.bikesched_migrations') IS NOT NULL THEN
        SELECT coalesce(max(version), 0) INTO installed FROM bikesched_migrations;
    END IF;
    WHILE installed < :version LOOP
        BEGIN
            EXECUTE CASE WHEN installed = 0 THEN :tables ELSE :refuse_old_nodes END;
            :migrations
            EXECUTE :switch;
            EXIT;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN  -- this gives back the locks taken so far
            reached := NULL;
            PERFORM pg_sleep(1);
        END;
    END LOOP;
    PERFORM set_config('search_path', own_search_path, true), set_config('lock_timeout', own_lock_timeout, true);
END
