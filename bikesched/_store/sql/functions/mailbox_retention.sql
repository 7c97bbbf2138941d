-- Deleting messages.

-- Looks at a batch of the messages whose time has come. Returns whether there may be more.
CREATE OR REPLACE FUNCTION bikesched_expire_messages(batch integer, cutoff timestamptz)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := bikesched_now();
    counted record;
BEGIN
    WITH due AS MATERIALIZED (
        SELECT m.id, m.taken_by, CASE
            WHEN m.taken_at IS NULL
                THEN CASE WHEN NOT m.has_ttl AND bikesched_was_held_at(m.address, m.ttl_ends_at) THEN 'keep' END
            -- Until the job has come further, its handler may not have got the message, and may yet give it back.
            WHEN (SELECT s.seen = ARRAY[m.id] AND (
                      SELECT bikesched_is_unreported(s.sequence, j.mark_sequence) FROM bikesched_jobs j
                      WHERE j.id = m.taken_by AND j.ended_at IS NULL)
                  FROM bikesched_steps s WHERE s.job_id = m.taken_by AND s.name = m.step) THEN 'keep'
            WHEN (SELECT NOT d.seen AND bikesched_can_go_back(m, moment) FROM bikesched_doubted_takes d
                  WHERE d.job_id = m.taken_by AND d.message_id = m.id) THEN 'keep'
            WHEN m.idempotency_digest IS NOT NULL THEN 'keep_key' END AS fate
        FROM bikesched_messages m WHERE m.expires_at <= moment ORDER BY m.expires_at LIMIT batch FOR UPDATE SKIP LOCKED
    ), old_keys AS MATERIALIZED (
        SELECT m.id FROM bikesched_messages m WHERE m.expires_at IS NULL AND m.taken_at <= cutoff
        ORDER BY m.taken_at LIMIT batch FOR UPDATE SKIP LOCKED
    ), kept AS (
        UPDATE bikesched_messages m
        SET expires_at = moment + coalesce(moment - m.taken_at + interval '1 minute', interval '1 day')
        WHERE m.id = ANY (ARRAY(SELECT id FROM due WHERE fate = 'keep'))
    ), emptied AS (
        UPDATE bikesched_messages m SET expires_at = NULL, payload = NULL, start = NULL, start_payload = NULL
        WHERE m.id = ANY (ARRAY(SELECT id FROM due WHERE fate = 'keep_key'))
    ), deleted AS (
        DELETE FROM bikesched_messages m
        WHERE m.id = ANY (ARRAY(SELECT id FROM due WHERE fate IS NULL UNION ALL TABLE old_keys))
    )
    SELECT (SELECT count(*) FROM due) AS due, (SELECT count(*) FROM old_keys) AS keys,
           array_agg(DISTINCT taken_by) AS takers, array_agg(id) AS ids
    INTO counted FROM due WHERE taken_by IS NOT NULL AND fate IS DISTINCT FROM 'keep';
    PERFORM bikesched_forget_doubts(counted.takers, counted.ids);
    RETURN batch IN (counted.due, counted.keys);
END $$;
