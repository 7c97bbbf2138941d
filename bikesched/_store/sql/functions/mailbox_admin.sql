-- Mailboxes as operators see them.

-- The addresses that have unread messages, up to `wanted` of them. It takes one index lookup for each.
CREATE OR REPLACE FUNCTION bikesched_unread_addresses(wanted integer) RETURNS SETOF bytea LANGUAGE sql STABLE AS $$
    WITH RECURSIVE found (address) AS (
        SELECT ''::bytea
        UNION ALL
        SELECT (SELECT m.address FROM bikesched_messages m
                WHERE m.address > found.address AND m.taken_at IS NULL ORDER BY 1 LIMIT 1)
        FROM found WHERE found.address IS NOT NULL
    )
    SELECT address FROM found WHERE address <> '' LIMIT wanted
$$;

-- The mailboxes that a job holds or held or, with no job, those that have messages which are unread or in doubt, oldest
-- unread message first. `stuck_after` leaves those with a message in doubt, those that no job holds or is about to, and,
-- after them, those whose holder has left a message unread for that many seconds.
CREATE OR REPLACE FUNCTION bikesched_list_mailboxes(job uuid, stuck_after double precision, wanted integer)
RETURNS TABLE (name text, key text, unread bigint, oldest_sent_at timestamptz, holder uuid, in_doubt bigint)
LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    moment timestamptz := bikesched_now();
BEGIN
    RETURN QUERY
    WITH doubted AS MATERIALIZED (
        SELECT m.address, m.mailbox, m.key, count(*) AS count FROM bikesched_messages_in_doubt(moment) m GROUP BY 1, 2, 3)
    SELECT listed.name COLLATE "default", listed.key COLLATE "default",
           (SELECT count(*) FROM bikesched_unread(listed.address, moment)), listed.sent_at, listed.holder, listed.in_doubt
    FROM (
        SELECT given.address, coalesce(given.name, first.mailbox, d.mailbox) AS name,
               coalesce(given.key, first.key, d.key) AS key, first.sent_at, live.job_id AS holder,
               coalesce(d.count, 0) AS in_doubt
        FROM (
            SELECT h.address, h.mailbox AS name, h.key FROM bikesched_mailbox_holders h WHERE h.job_id = job
            UNION ALL
            SELECT address, NULL, NULL
            FROM (SELECT bikesched_unread_addresses(10000) UNION SELECT address FROM doubted) AS a (address)
            WHERE job IS NULL) given
        LEFT JOIN doubted d ON d.address = given.address
        LEFT JOIN LATERAL (
            SELECT m.mailbox, m.key, m.sent_at FROM bikesched_unread(given.address, moment) m
            ORDER BY m.position LIMIT 1) first ON true
        LEFT JOIN bikesched_live_holder(given.address) live ON true
        WHERE (job IS NOT NULL OR first.sent_at IS NOT NULL OR d.count > 0)
          AND (stuck_after IS NULL OR d.count > 0 OR CASE
              WHEN live.job_id IS NOT NULL THEN first.sent_at < bikesched_after(moment, -stuck_after)
              ELSE given.address <> ALL (ARRAY(SELECT i.digest FROM bikesched_inbox i WHERE i.kind = 'successor')) END)
        ORDER BY stuck_after IS NOT NULL AND d.count IS NULL, stuck_after IS NOT NULL AND live.job_id IS NOT NULL,
                 first.sent_at, 2, 3
        LIMIT wanted) listed;
END $$;

-- The messages of a mailbox and key that are in doubt, and then the unread ones in the order in which they will be taken.
CREATE OR REPLACE FUNCTION bikesched_list_messages(mailbox text, key text, with_values boolean, wanted integer)
RETURNS TABLE (id uuid, sent_at timestamptz, expires_at timestamptz, starts text, payload text, taken_by uuid)
LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    moment timestamptz := bikesched_now();
    asked bytea := bikesched_address(mailbox, key);
BEGIN
    RETURN QUERY
    SELECT m.id, m.sent_at, CASE WHEN m.has_ttl THEN m.ttl_ends_at END, m.start->>'name',
           CASE WHEN with_values THEN bikesched_preview(m.payload) END, m.taken_by
    FROM (SELECT * FROM bikesched_messages_in_doubt(moment) m WHERE m.address = asked
          UNION ALL
          (SELECT * FROM bikesched_unread(asked, moment) m ORDER BY m.position LIMIT wanted)) m
    ORDER BY m.taken_by IS NULL, m.position LIMIT wanted;
END $$;

-- Discards the messages of a mailbox and key that are unread or in doubt, or one of them, and returns how many. They count
-- as taken, so that a sender's repeat does not bring one back. A call that is sent again discards nothing more.
CREATE OR REPLACE FUNCTION bikesched_discard_messages(
    call uuid, who text, mailbox_name text, mailbox_key text, message uuid
) RETURNS bigint LANGUAGE plpgsql :settings AS $$
DECLARE
    moment timestamptz := bikesched_now();
    wanted bytea := bikesched_address(mailbox_name, mailbox_key);
    discarded bigint := (SELECT a.count FROM bikesched_audit a WHERE a.id = call);
BEGIN
    IF discarded IS NOT NULL THEN
        RETURN discarded;
    END IF;
    PERFORM set_config('lock_timeout', '20ms', true);  -- if a message is locked, the caller tries again
    UPDATE bikesched_messages m SET taken_at = moment, expires_at = greatest(m.resent_until, moment), payload = NULL
    WHERE m.id = ANY (ARRAY(
        SELECT m.id FROM bikesched_messages m WHERE message IS NULL AND m.address = wanted AND m.taken_at IS NULL FOR UPDATE
    ) || ARRAY(
        SELECT m.id FROM bikesched_messages m
        WHERE m.id = message AND (m.address = wanted AND m.taken_at IS NULL) IS TRUE FOR UPDATE
    ) || ARRAY(
        SELECT m.id FROM bikesched_messages_in_doubt(moment) m WHERE m.address = wanted AND (m.id <> message) IS NOT TRUE));
    GET DIAGNOSTICS discarded = ROW_COUNT;
    IF discarded > 0 THEN
        PERFORM bikesched_record_action(
            call, who, 'discard', 'mailbox', mailbox_name,
            jsonb_strip_nulls(jsonb_build_object('key', mailbox_key, 'id', message))::text, NULL, discarded, '{}');
    END IF;
    RETURN discarded;
END $$;
