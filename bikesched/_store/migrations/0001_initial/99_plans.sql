-- Each function carries its own settings, because a pooler or a caller's connection would not keep a session's.
-- They make it find this schema's tables, and plan once, through indexes, however small a table is at the time.
-- Bitmap scans are off because only plain index scans mark dead entries for the next scan to skip.
DO $$
DECLARE
    routine regprocedure;
BEGIN
    FOR routine IN
        SELECT p.oid FROM pg_proc p JOIN pg_language l ON l.oid = p.prolang
        WHERE p.pronamespace = (SELECT oid FROM pg_namespace WHERE nspname = current_schema())
          AND starts_with(p.proname, 'bikesched_') AND l.lanname = 'plpgsql'
          -- These are only called by the others, and often enough for the settings to cost something.
          AND p.proname NOT IN ('bikesched_announce', 'bikesched_post', 'bikesched_notify_timer', 'bikesched_end',
                                'bikesched_allowance', 'bikesched_tell_of_room', 'bikesched_topics',
                                'bikesched_has_children', 'bikesched_give_way', 'bikesched_tell_of_end',
                                'bikesched_enqueue', 'bikesched_settle', 'bikesched_take_events', 'bikesched_wake',
                                'bikesched_share_out', 'bikesched_reserve_keys')
    LOOP
        EXECUTE format('ALTER FUNCTION %s SET search_path FROM CURRENT SET plan_cache_mode = force_generic_plan '
                       'SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off', routine);
    END LOOP;
    -- Tells this installation from any other, so that a caller's connection to another database can be refused.
    EXECUTE format('COMMENT ON TABLE bikesched_jobs IS %L', 'bikesched ' || gen_random_uuid());
END $$;
