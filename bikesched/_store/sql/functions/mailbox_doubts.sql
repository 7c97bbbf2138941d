-- Messages that a job took just before a crash, and that its handler may never have seen.
--
-- Usually the next run hands the message over. If the job ends first, the message is in doubt: it is kept and shown until
-- an operator decides. It does not go back by itself, because the crashed run may have begun a step with it, whose effect
-- another job would repeat under another key.

-- A job's last wait for a message, and what it took. Earlier takes are not in doubt, since a run writes such a wait only
-- after it has handed over or given back the message before. Other later records prove nothing, as they may come from
-- another branch.
CREATE OR REPLACE FUNCTION bikesched_last_take(job uuid) RETURNS TABLE (step text, message_id uuid, sequence integer)
LANGUAGE sql STABLE AS $$
    SELECT s.name, s.seen[1], s.sequence FROM bikesched_steps s
    WHERE s.job_id = job AND bikesched_has_mailbox(s.events) AND s.error IS NULL ORDER BY s.sequence DESC LIMIT 1
$$;

-- Whether a step may have been recorded by a run that has not reported. A pinned mark does not say: see bikesched_pin_mark.
CREATE OR REPLACE FUNCTION bikesched_is_unreported(sequence integer, mark_sequence integer) RETURNS boolean
IMMUTABLE RETURN sequence > coalesce(nullif(mark_sequence, 2147483647), 0);

-- The runs of these locked jobs have crashed.
CREATE OR REPLACE FUNCTION bikesched_doubt_takes(ids uuid[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    INSERT INTO bikesched_doubted_takes (job_id, message_id)
    SELECT j.id, t.message_id FROM bikesched_jobs j, bikesched_last_take(j.id) t
    WHERE j.id = ANY (ids) AND bikesched_is_unreported(t.sequence, j.mark_sequence)
      AND (SELECT true FROM bikesched_messages m WHERE m.id = t.message_id)
      AND (SELECT true FROM bikesched_doubted_takes d WHERE d.job_id = j.id AND d.message_id = t.message_id) IS NULL;
END $$;

-- A replay has handed this step's message to the handler.
CREATE OR REPLACE FUNCTION bikesched_confirm_take(job uuid, step_name text) RETURNS void
LANGUAGE plpgsql :settings AS $$
BEGIN
    UPDATE bikesched_doubted_takes d SET seen = true WHERE d.ctid = ANY (ARRAY(
        SELECT d.ctid FROM bikesched_doubted_takes d
        WHERE d.job_id = job AND (SELECT m.step = step_name FROM bikesched_messages m WHERE m.id = d.message_id)
        FOR UPDATE SKIP LOCKED));
END $$;

-- These jobs end or restart. Nothing stays in doubt if their handlers have `finished`, and otherwise only the last take.
CREATE OR REPLACE FUNCTION bikesched_settle_doubts(ids uuid[], finished boolean) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM bikesched_doubted_takes d WHERE d.ctid = ANY (ARRAY(
        SELECT d.ctid FROM bikesched_doubted_takes d
        WHERE d.job_id = ANY (ids)
          AND (finished OR (SELECT m.step FROM bikesched_messages m WHERE m.id = d.message_id)
                           IS DISTINCT FROM (SELECT t.step FROM bikesched_last_take(d.job_id) t))
        FOR UPDATE SKIP LOCKED));
END $$;

-- These messages are deleted or go back, and these jobs had taken them.
CREATE OR REPLACE FUNCTION bikesched_forget_doubts(job_ids uuid[], message_ids uuid[])
RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    DELETE FROM bikesched_doubted_takes d WHERE d.ctid = ANY (ARRAY(
        SELECT d.ctid FROM bikesched_doubted_takes d
        WHERE d.job_id = ANY (job_ids) AND (d.message_id IN (SELECT unnest(message_ids))) IS TRUE
        FOR UPDATE SKIP LOCKED));
END $$;

-- Whether a taken message is still of use to someone, if its handler has not seen it.
CREATE OR REPLACE FUNCTION bikesched_can_go_back(m bikesched_messages, moment timestamptz) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT m.payload IS NOT NULL AND (NOT m.has_ttl OR m.ttl_ends_at > moment) $$;

CREATE OR REPLACE FUNCTION bikesched_messages_in_doubt(moment timestamptz)
RETURNS SETOF bikesched_messages LANGUAGE sql STABLE AS $$
    SELECT m.* FROM bikesched_doubted_takes d CROSS JOIN LATERAL (
        SELECT * FROM bikesched_messages m
        WHERE m.id = d.message_id AND m.taken_by = d.job_id AND bikesched_can_go_back(m, moment) OFFSET 0) m
    WHERE NOT d.seen AND (SELECT j.ended_at IS NULL FROM bikesched_jobs j WHERE j.id = d.job_id) IS NOT TRUE
$$;

-- Puts a message that is in doubt back at the front of its mailbox, and returns whether it was in doubt. The job that took
-- it can then no longer be retried. A call that is sent again changes nothing more.
CREATE OR REPLACE FUNCTION bikesched_redeliver(call uuid, who text, mailbox_name text, mailbox_key text, message uuid)
RETURNS boolean LANGUAGE plpgsql :settings AS $$
DECLARE
    moment timestamptz := bikesched_now();
    wanted bytea := bikesched_address(mailbox_name, mailbox_key);
    taker uuid;
BEGIN
    IF (SELECT true FROM bikesched_audit a WHERE a.id = call) THEN
        RETURN true;
    END IF;
    PERFORM set_config('lock_timeout', '20ms', true);  -- if a row is locked, the caller tries again
    SELECT m.taken_by INTO taker FROM bikesched_messages m WHERE m.id = message FOR UPDATE;
    PERFORM FROM bikesched_jobs j WHERE j.id = taker FOR NO KEY UPDATE;  -- against a retry at the same time
    IF NOT EXISTS (SELECT FROM bikesched_messages_in_doubt(moment) m WHERE m.id = message AND m.address = wanted) THEN
        RETURN false;
    END IF;
    UPDATE bikesched_mailbox_holders h SET superseded = true WHERE h.job_id = taker AND h.address = wanted;
    UPDATE bikesched_messages m
    SET ttl_ends_at = CASE WHEN m.has_ttl THEN m.ttl_ends_at ELSE bikesched_after(moment, :event_ttl) END,
        outlasts = (SELECT h.job_id FROM bikesched_last_holder(wanted) h)
    WHERE m.id = message;
    PERFORM bikesched_put_back(ARRAY[message]), bikesched_add_to_inbox('successor', ARRAY[wanted]);
    PERFORM bikesched_record_action(
        call, who, 'redeliver', 'mailbox', mailbox_name, jsonb_build_object('key', mailbox_key, 'id', message)::text,
        NULL, 1, '{}');
    RETURN true;
END $$;
