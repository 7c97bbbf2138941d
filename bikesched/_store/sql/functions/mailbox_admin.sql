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

-- The mailboxes that a job holds or held or, with no job, those that have unread messages, oldest message first.
-- `only_unheld` leaves those that no job holds or is about to.
CREATE OR REPLACE FUNCTION bikesched_list_mailboxes(job uuid, only_unheld boolean, wanted integer)
RETURNS TABLE (name text, key text, unread bigint, oldest_sent_at timestamptz, holder uuid)
LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    moment timestamptz := bikesched_now();
BEGIN
    RETURN QUERY
    SELECT listed.name COLLATE "default", listed.key COLLATE "default",
           (SELECT count(*) FROM bikesched_unread(listed.address, moment)), listed.sent_at, listed.holder
    FROM (
        SELECT given.address, coalesce(given.name, first.mailbox) AS name, coalesce(given.key, first.key) AS key,
               first.sent_at, live.job_id AS holder
        FROM (
            SELECT h.address, h.mailbox AS name, h.key FROM bikesched_mailbox_holders h WHERE h.job_id = job
            UNION ALL
            SELECT address, NULL, NULL FROM bikesched_unread_addresses(10000) address WHERE job IS NULL) given
        LEFT JOIN LATERAL (
            SELECT m.mailbox, m.key, m.sent_at FROM bikesched_unread(given.address, moment) m
            ORDER BY m.position LIMIT 1) first ON true
        LEFT JOIN bikesched_live_holder(given.address) live ON true
        WHERE (job IS NOT NULL OR first.sent_at IS NOT NULL)
          AND (NOT only_unheld OR live.job_id IS NULL AND given.address <> ALL (ARRAY(
              SELECT i.digest FROM bikesched_inbox i WHERE i.kind = 'successor')))
        ORDER BY first.sent_at, 2, 3 LIMIT wanted) listed;
END $$;

-- The unread messages of a mailbox and key, in the order in which they will be taken.
CREATE OR REPLACE FUNCTION bikesched_list_messages(mailbox text, key text, with_values boolean, wanted integer)
RETURNS TABLE (id uuid, sent_at timestamptz, expires_at timestamptz, starts text, payload text)
LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    moment timestamptz := bikesched_now();
BEGIN
    RETURN QUERY
    SELECT m.id, m.sent_at, CASE WHEN m.has_ttl THEN m.ttl_ends_at END, m.start->>'name',
           CASE WHEN with_values THEN bikesched_preview(m.payload) END
    FROM bikesched_unread(bikesched_address(bikesched_list_messages.mailbox, bikesched_list_messages.key), moment) m
    ORDER BY m.position LIMIT wanted;
END $$;

-- Discards the unread messages of a mailbox and key, or one of them, and returns how many. They count as taken, so that
-- a sender's repeat does not bring one back. A call that is sent again discards nothing more.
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
    WHERE m.address = wanted AND m.taken_at IS NULL AND (m.id <> message) IS NOT TRUE;
    GET DIAGNOSTICS discarded = ROW_COUNT;
    IF discarded > 0 THEN
        PERFORM bikesched_record_action(
            call, who, 'discard', 'mailbox', mailbox_name,
            jsonb_strip_nulls(jsonb_build_object('key', mailbox_key, 'id', message))::text, NULL, discarded, '{}');
    END IF;
    RETURN discarded;
END $$;
