-- What the other files about mailboxes build on. An address is the digest of a mailbox and a key.
--
-- A step waits for a message as for an event: its `events` has [label, mailbox, key, true], and the address is among
-- its `topics`. But only a running handler takes a message. A suspended job is just woken, so that a job which never
-- runs again has taken nothing.

-- No name contains a line break, so no address equals the topic of an event.
CREATE OR REPLACE FUNCTION bikesched_address(mailbox text, key text) RETURNS bytea
STABLE RETURN bikesched_digest(mailbox || E'\n', key);

CREATE OR REPLACE FUNCTION bikesched_has_mailbox(events jsonb) RETURNS boolean IMMUTABLE RETURN events @> '[[true]]';

-- Whether a job that is live or still kept has held the address since that moment or before.
CREATE OR REPLACE FUNCTION bikesched_was_held_at(wanted bytea, moment timestamptz)
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM bikesched_mailbox_holders h WHERE h.address = wanted AND NOT h.superseded AND h.since <= moment);
END $$;

-- The messages of an address that can be taken. Order them by position.
CREATE OR REPLACE FUNCTION bikesched_unread(wanted bytea, moment timestamptz)
RETURNS SETOF bikesched_messages LANGUAGE sql STABLE AS $$
    SELECT * FROM bikesched_messages m
    WHERE m.address = wanted AND m.taken_at IS NULL
      AND m.position >= coalesce((SELECT c.position FROM bikesched_mailbox_cursors c WHERE c.address = wanted), 0)
      AND CASE WHEN m.ttl_ends_at > moment THEN true
               ELSE NOT m.has_ttl AND bikesched_was_held_at(m.address, m.ttl_ends_at) END
$$;

CREATE OR REPLACE FUNCTION bikesched_is_empty(wanted bytea) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN NOT EXISTS (SELECT FROM bikesched_unread(wanted, '-infinity'));
END $$;

-- The message that a wait would take, and the place of its mailbox among the wait's choices. One that was sent after
-- the deadline is too late, unless the clock has stepped back since.
CREATE OR REPLACE FUNCTION bikesched_next_message(addresses bytea[], deadline timestamptz, moment timestamptz)
RETURNS TABLE (id uuid, sent_at timestamptz, size integer, choice integer) LANGUAGE sql STABLE AS $$
    SELECT m.id, m.sent_at, m.size, wanted.n::integer FROM unnest(addresses) WITH ORDINALITY AS wanted (address, n)
    CROSS JOIN LATERAL (
        SELECT m.id, m.sent_at, m.position, octet_length(m.payload) AS size
        FROM bikesched_unread(wanted.address, moment) m ORDER BY m.position LIMIT 1) m
    WHERE (m.sent_at > deadline AND m.sent_at <= moment) IS NOT TRUE
    ORDER BY m.position LIMIT 1
$$;

-- The job that holds the address now. Of several, it is the one that has held it for longest.
CREATE OR REPLACE FUNCTION bikesched_live_holder(wanted bytea) RETURNS TABLE (job_id uuid) LANGUAGE sql STABLE AS $$
    SELECT h.job_id FROM bikesched_mailbox_holders h
    WHERE h.address = wanted AND NOT h.superseded AND h.ended_at IS NULL ORDER BY h.number LIMIT 1
$$;

-- The job that held the address last.
CREATE OR REPLACE FUNCTION bikesched_last_holder(wanted bytea)
RETURNS SETOF bikesched_mailbox_holders LANGUAGE sql STABLE AS $$
    SELECT * FROM bikesched_mailbox_holders h
    WHERE h.address = wanted AND NOT h.superseded ORDER BY h.ended_at DESC, h.number DESC LIMIT 1
$$;

-- A message may be committed after one with a higher position. So each sender shares this lock, and a
-- cursor moves only while none does. Addresses share 256 locks, which bounds the locks of one transaction.
CREATE OR REPLACE FUNCTION bikesched_cursor_lock(address bytea) RETURNS text
IMMUTABLE RETURN 'mailbox cursor ' || get_byte(address, 0)::text;

CREATE OR REPLACE FUNCTION bikesched_keep_cursors(addresses bytea[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM bikesched_lock_shared(subject)
    FROM (SELECT DISTINCT bikesched_cursor_lock(unnest(addresses))) AS locks (subject);
END $$;

-- Moves an address's cursor to its first unread message or, if it has none, to the position that was just taken.
CREATE OR REPLACE FUNCTION bikesched_advance_cursor(wanted bytea, taken bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF pg_try_advisory_xact_lock('bikesched_jobs'::regclass::oid::integer, hashtext(bikesched_cursor_lock(wanted))) THEN
        taken := coalesce((SELECT min(m.position) FROM bikesched_unread(wanted, '-infinity') m), taken);
        UPDATE bikesched_mailbox_cursors c SET position = taken WHERE c.address = (
            SELECT own.address FROM bikesched_mailbox_cursors own WHERE own.address = wanted FOR UPDATE SKIP LOCKED);
        INSERT INTO bikesched_mailbox_cursors SELECT wanted, taken
        WHERE (SELECT true FROM bikesched_mailbox_cursors c WHERE c.address = wanted) IS NULL;
    END IF;
END $$;

-- Tells the running jobs that wait for these addresses that there are messages. A notification holds 8,000 bytes.
CREATE OR REPLACE FUNCTION bikesched_notify_receivers(addresses bytea[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    PERFORM bikesched_notify(E'messages\n' || string_agg(encode(address, 'hex'), E'\n'))
    FROM (SELECT address, row_number() OVER () / 200 AS page
          FROM (SELECT DISTINCT unnest(addresses)) AS a (address)) paged
    GROUP BY page;
END $$;

-- The inbox wakes the suspended jobs. For a caller's transaction, which may be silent, it also tells the running ones.
CREATE OR REPLACE FUNCTION bikesched_announce_messages(addresses bytea[], shared boolean)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM bikesched_notify_receivers(addresses) WHERE shared;
    PERFORM bikesched_add_to_inbox(CASE WHEN shared THEN 'message' ELSE 'unannounced' END, addresses);
END $$;
