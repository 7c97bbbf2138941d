-- Sending messages.

-- Stores messages in the order given. Each row of the answer is for message `n`, from 1: the `id` of the message that
-- is stored, which is an earlier one's if that has its idempotency key, or NULL if its mailbox is full. With `starts`,
-- `job_id` is the job that holds its mailbox. A new message that starts nothing has no row.
CREATE OR REPLACE FUNCTION bikesched_insert_messages(
    shared boolean,  -- as in bikesched_insert_jobs
    resent_for double precision,  -- the seconds for which the sender may send them again
    keep_history double precision,
    ids uuid[], mailboxes text[], keys text[], payloads text[], idempotency_keys text[], ttls double precision[],
    start_ids uuid[], starts text[], start_payloads text[]
) RETURNS TABLE (n integer, id uuid, job_id uuid) LANGUAGE plpgsql :settings AS $$
DECLARE
    moment timestamptz := bikesched_now();
    addresses bytea[] := ARRAY(SELECT bikesched_address(unnest(mailboxes), unnest(keys)));
    digests bytea[];
    old_lock_timeout text := current_setting('lock_timeout');
    stored record;
    existing_ids uuid[] := ids;
    job_ids uuid[];
BEGIN
    IF NOT shared THEN
        PERFORM bikesched_join_caller();
    END IF;
    PERFORM bikesched_keep_cursors(addresses);
    IF shared AND num_nonnulls(idempotency_keys, starts) > 0 THEN
        PERFORM set_config('lock_timeout', '5ms', true);
    END IF;
    IF idempotency_keys IS NOT NULL THEN
        digests := ARRAY(SELECT bikesched_digest(encode(unnest(addresses), 'hex'), unnest(idempotency_keys)));
    END IF;
    WITH inserted AS (
        INSERT INTO bikesched_messages AS m (
            id, ordinal, sent_at, resent_until, ttl_ends_at, expires_at, has_ttl, address, mailbox, key,
            idempotency_digest, payload, start, start_payload, outlasts)
        SELECT g.id, g.ordinal, moment, bikesched_after(moment, resent_for),
               g.ttl_ends_at, g.ttl_ends_at, g.ttl IS NOT NULL, g.address, g.mailbox, g.key,
               g.digest, g.payload, g.start::jsonb, g.start_payload,
               CASE WHEN g.start IS NOT NULL THEN (
                   SELECT h.job_id FROM bikesched_live_holder(g.address) h
                   WHERE (SELECT j.ending IS NOT NULL FROM bikesched_jobs j WHERE j.id = h.job_id)) END
        FROM (
            -- The room is worked out once for each address, since that may mean counting all of its messages.
            SELECT ranked.*, coalesce(last.ordinal, 0) + ranked.rank AS ordinal, max(CASE
                       WHEN coalesce(last.ordinal, 0) + ranked.added <= :max_unread THEN ranked.added
                       WHEN ranked.rank = 1 THEN bikesched_mailbox_room(ranked.address, last.ordinal, ranked.added, moment)
                   END) OVER (PARTITION BY ranked.address) AS room
            FROM (SELECT *, row_number() OVER (PARTITION BY given.address ORDER BY given.n) AS rank,
                         count(*) OVER (PARTITION BY given.address) AS added,
                         bikesched_after(moment, coalesce(given.ttl, :event_ttl)) AS ttl_ends_at FROM (
                SELECT generate_series(1, cardinality(ids)) AS n, unnest(ids) AS id, unnest(addresses) AS address,
                       unnest(mailboxes) AS mailbox, unnest(keys) AS key, unnest(payloads) AS payload,
                       unnest(digests) AS digest, unnest(ttls) AS ttl, unnest(starts) AS start,
                       unnest(start_payloads) AS start_payload) given) ranked
            LEFT JOIN LATERAL (
                SELECT u.ordinal FROM bikesched_unread(ranked.address, '-infinity') u
                ORDER BY u.position DESC LIMIT 1) last ON true) g
        WHERE g.rank <= g.room
        ORDER BY g.n
        ON CONFLICT DO NOTHING
        RETURNING m.id, m.address, m.start IS NOT NULL AS starts
    )
    SELECT array_agg(i.id) AS ids, array_agg(i.address) AS addresses,
           array_agg(i.address) FILTER (WHERE i.starts) AS starting
    INTO stored FROM inserted i;
    IF cardinality(stored.ids) IS DISTINCT FROM cardinality(ids) THEN
        PERFORM bikesched_await_standby();
        existing_ids := ARRAY(
            SELECT coalesce((SELECT m.id FROM bikesched_messages m WHERE m.id = given.id),
                            (SELECT m.id FROM bikesched_messages m WHERE m.idempotency_digest = given.digest))
            FROM unnest(ids, digests) AS given (id, digest));
    END IF;
    IF starts IS NOT NULL THEN
        job_ids := bikesched_hold_or_start(
            shared, keep_history, existing_ids, stored.ids, start_ids, starts, start_payloads);
        -- A holder may be ending at this moment, without seeing the message.
        PERFORM bikesched_add_to_inbox('successor', stored.starting);
    END IF;
    PERFORM set_config('lock_timeout', old_lock_timeout, true);
    PERFORM bikesched_announce_messages(stored.addresses, shared);
    IF shared THEN  -- the inbox would wake them too, one commit later
        PERFORM bikesched_wake(ARRAY(
            SELECT j.id FROM bikesched_jobs j WHERE j.awaiting IS NOT NULL
              AND j.id = ANY (ARRAY(SELECT w.job_id FROM bikesched_waits w WHERE w.topic = ANY (stored.addresses)))
            FOR NO KEY UPDATE SKIP LOCKED));
    END IF;
    RETURN QUERY
    SELECT sent.n::integer, sent.stored_id, sent.job_id
    FROM unnest(ids, existing_ids, job_ids) WITH ORDINALITY AS sent (given_id, stored_id, job_id, n)
    WHERE sent.job_id IS NOT NULL OR sent.stored_id IS DISTINCT FROM sent.given_id;
END $$;

-- How many of `added` more messages an address has room for. It counts only if the ordinals say that not all fit, since
-- expired messages leave gaps in them.
CREATE OR REPLACE FUNCTION bikesched_mailbox_room(wanted bytea, last_ordinal bigint, added bigint, moment timestamptz)
RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF last_ordinal + added - (SELECT m.ordinal FROM bikesched_unread(wanted, moment) m ORDER BY m.position LIMIT 1)
       < :max_unread THEN
        RETURN added;
    END IF;
    RETURN least(added, :max_unread - (SELECT count(*) FROM bikesched_unread(wanted, moment)));
END $$;

-- The public function: see api.sql. Returns the message's id or, with `start`, that of the job which holds the mailbox.
CREATE OR REPLACE FUNCTION bikesched_send(
    mailbox text, key text, message anycompatible DEFAULT NULL::text, idempotency_key text DEFAULT NULL,
    ttl interval DEFAULT NULL, start text DEFAULT NULL, start_payload jsonb DEFAULT NULL
) RETURNS uuid LANGUAGE plpgsql :settings AS $$
DECLARE
    message_id uuid := bikesched_api_id();
    sent record;
    mistake text := CASE WHEN mailbox IS NULL THEN 'mailbox must not be NULL' WHEN key IS NULL THEN 'key must not be NULL'
                         WHEN start IS NULL AND start_payload IS NOT NULL THEN 'start_payload needs start' END;
BEGIN
    IF mistake IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = mistake;
    END IF;
    SELECT * INTO sent FROM bikesched_insert_messages(
        shared => false, resent_for => NULL, keep_history => NULL, ids => ARRAY[message_id],
        mailboxes => ARRAY[bikesched_api_name('mailbox', mailbox)],
        keys => ARRAY[bikesched_api_text('key', key, :max_key)],
        payloads => ARRAY[coalesce(bikesched_api_json('message', message, :max_payload), 'null')],
        idempotency_keys => nullif(ARRAY[bikesched_api_text('idempotency_key', idempotency_key, :max_key)], '{NULL}'),
        ttls => ARRAY[bikesched_api_seconds('ttl', ttl, true)],
        start_ids => ARRAY[bikesched_api_id()],
        starts => CASE WHEN start IS NOT NULL THEN
            ARRAY[json_build_object('name', bikesched_api_name('start', start))::text] END,
        start_payloads => CASE WHEN start IS NOT NULL THEN
            ARRAY[coalesce(bikesched_api_json('start_payload', start_payload, :max_payload), 'null')] END);
    IF FOUND AND sent.id IS NULL THEN
        RAISE program_limit_exceeded
        USING MESSAGE = format('mailbox %L is full for key %L: it has :max_unread unread messages', mailbox, key);
    END IF;
    RETURN coalesce(sent.job_id, sent.id, message_id);
END $$;
