-- The jobs that hold mailboxes. A job holds an address from when a message starts it, or from its first wait for one,
-- until it ends. Its row stays for as long as it can be retried.

-- A new holder counts from when the last one did, and so takes over the messages that were kept for that one.
CREATE OR REPLACE FUNCTION bikesched_held_since(wanted bytea, moment timestamptz)
RETURNS timestamptz LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN least(moment, (SELECT h.since FROM bikesched_last_holder(wanted) h));
END $$;

CREATE OR REPLACE FUNCTION bikesched_last_unread(wanted bytea) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT m.position FROM bikesched_unread(wanted, '-infinity') m ORDER BY m.position DESC LIMIT 1);
END $$;

-- Makes the jobs of these waits holders of the mailboxes that they wait for.
CREATE OR REPLACE FUNCTION bikesched_hold_mailboxes(job_ids uuid[], names text[], moment timestamptz)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH added AS (
        INSERT INTO bikesched_mailbox_holders (job_id, since, started, address, mailbox, key)
        SELECT s.job_id, bikesched_held_since(s.topics[n], moment), false, s.topics[n], choice->>1, choice->>2
        FROM bikesched_waiting_steps(job_ids, names) s, jsonb_array_elements(s.events) WITH ORDINALITY AS c (choice, n)
        WHERE choice->3 IS NOT NULL  -- ON CONFLICT alone would wait for a transaction that has changed the row
          AND (SELECT true FROM bikesched_mailbox_holders h WHERE h.job_id = s.job_id AND h.address = s.topics[n]) IS NULL
        ON CONFLICT (job_id, address) DO NOTHING
        RETURNING job_id
    )
    UPDATE bikesched_jobs j SET holds_mailbox = true WHERE j.id = ANY (ARRAY(TABLE added)) AND j.holds_mailbox IS NULL;
END $$;

-- Starts a job for each of these messages, whose addresses differ, unless a message has started one that is live.
CREATE OR REPLACE FUNCTION bikesched_start_holders(
    shared boolean, keep_history double precision, message_ids uuid[], ids uuid[], starts jsonb[], payloads text[]
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    started uuid[];
BEGIN
    WITH added AS (
        INSERT INTO bikesched_mailbox_holders (job_id, since, started, left_unread, address, mailbox, key)
        SELECT given.id, bikesched_held_since(m.address, bikesched_now()), true, bikesched_last_unread(m.address),
               m.address, m.mailbox, m.key
        FROM unnest(message_ids, ids) AS given (message_id, id)
        JOIN bikesched_messages m ON m.id = ANY (ARRAY[given.message_id])
        ORDER BY m.address
        ON CONFLICT DO NOTHING
        RETURNING job_id
    )
    SELECT array_agg(job_id) INTO started FROM added;
    IF started IS NULL THEN
        RETURN;
    END IF;
    PERFORM bikesched_insert_jobs(
        shared => shared, resent => false, keep_history => keep_history, ids => array_agg(g.id),
        payloads => array_agg(g.payload), names => array_agg(o.name), queues => array_agg(o.queue),
        priorities => array_agg(o.priority), delays => array_agg(o.delay), ats => array_agg(o.at),
        attempts => array_agg(o.attempts), run_timeouts => array_agg(o.run_timeout), refs => array_agg(o.reference),
        groups => array_agg(o."group"), start_withins => array_agg(o.start_within), metadatas => array_agg(o.metadata))
    FROM unnest(ids, starts, payloads) AS g (id, start, payload), jsonb_to_record(g.start) AS o (
        name text, queue text, priority integer, delay double precision, at timestamptz, attempts integer,
        run_timeout double precision, reference text, "group" text, start_within double precision, metadata text)
    WHERE g.id IN (SELECT unnest(started));
    UPDATE bikesched_jobs j SET holds_mailbox = true WHERE j.id = ANY (started);
END $$;

-- For each sent message that can start a job: the job that holds its mailbox, which is started if there is none. A
-- message that is not among the `new_ids` was sent before, and gets the job that took it or was there to take it.
CREATE OR REPLACE FUNCTION bikesched_hold_or_start(
    shared boolean, keep_history double precision, message_ids uuid[], new_ids uuid[], ids uuid[], starts text[],
    payloads text[]
) RETURNS uuid[] LANGUAGE plpgsql AS $$
DECLARE
    found_now record;
BEGIN
    LOOP
        WITH sent AS MATERIALIZED (
            SELECT g.*, m.address, coalesce(
                m.taken_by, (SELECT h.job_id FROM bikesched_live_holder(m.address) h),
                CASE WHEN (g.message_id IN (SELECT unnest(new_ids))) IS NOT TRUE AND m.start IS NOT NULL
                     THEN (SELECT h.job_id FROM bikesched_last_holder(m.address) h) END) AS holder
            FROM unnest(message_ids, ids, starts, payloads) WITH ORDINALITY AS g (message_id, id, start, payload, n)
            LEFT JOIN LATERAL (
                SELECT * FROM bikesched_messages m WHERE m.id = g.message_id AND g.start IS NOT NULL OFFSET 0) m ON true
        )
        SELECT ARRAY(SELECT holder FROM sent ORDER BY n) AS holders, array_agg(message_id) AS message_ids,
               array_agg(id) AS ids, array_agg(start::jsonb) AS starts, array_agg(payload) AS payloads
        INTO found_now
        FROM (SELECT DISTINCT ON (address) * FROM sent WHERE address IS NOT NULL AND holder IS NULL
              ORDER BY address, n) unheld;
        IF found_now.ids IS NULL THEN
            RETURN found_now.holders;
        END IF;
        PERFORM bikesched_start_holders(
            shared, keep_history, found_now.message_ids, found_now.ids, found_now.starts, found_now.payloads);
    END LOOP;
END $$;

-- These locked jobs have ended. One that succeeded is followed by a successor, if any unread message can start one. So
-- that jobs do not follow each other in a loop, the messages that were there when a message started it do not count if
-- it took none. After a job that did not succeed, only a message that came too late for it counts.
CREATE OR REPLACE FUNCTION bikesched_release_mailboxes(ids uuid[], succeeded boolean)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    addresses bytea[];
BEGIN
    WITH released AS (
        UPDATE bikesched_mailbox_holders h
        SET ended_at = bikesched_now(), left_unread = CASE
            WHEN NOT succeeded THEN bikesched_last_unread(h.address) WHEN h.first_taken IS NULL THEN h.left_unread END
        WHERE h.job_id = ANY (ids) AND h.ended_at IS NULL
        RETURNING h.job_id, h.address
    ), deleted_waits AS (  -- which every later send would read
        DELETE FROM bikesched_waits w WHERE w.ctid = ANY (ARRAY(
            SELECT own.ctid FROM released r CROSS JOIN LATERAL (
                SELECT w.ctid FROM bikesched_waits w WHERE w.topic = r.address AND w.job_id = r.job_id
                FOR UPDATE SKIP LOCKED) own))
    )
    SELECT array_agg(address) INTO addresses FROM released;
    PERFORM bikesched_add_to_inbox('successor', addresses), bikesched_settle_doubts(ids, succeeded);
END $$;

-- For the inbox: starts a job for each of these addresses that nobody holds, from its oldest message that may start
-- one. Returns the addresses for which a sender's open transaction is starting a job, and which must be tried again.
CREATE OR REPLACE FUNCTION bikesched_start_successors(addresses bytea[])
RETURNS bytea[] LANGUAGE plpgsql :settings SET lock_timeout = '5ms' AS $$
DECLARE
    moment timestamptz := bikesched_now();
    due record;
    skipped bytea[];
BEGIN
    FOR due IN
        SELECT wanted.address, m.id, m.start, m.start_payload,
               (SELECT date_part('epoch', j.history) FROM bikesched_jobs j WHERE j.id = last.job_id) AS keep_history
        FROM (SELECT * FROM unnest(addresses) AS given (address)
              WHERE (SELECT true FROM bikesched_live_holder(given.address)) IS NULL OFFSET 0) wanted
        LEFT JOIN bikesched_last_holder(wanted.address) last ON true
        CROSS JOIN LATERAL (
            SELECT m.id, m.start, m.start_payload FROM bikesched_unread(wanted.address, moment) m
            WHERE m.start IS NOT NULL AND (m.position > coalesce(last.left_unread, 0) OR m.outlasts = last.job_id)
            ORDER BY m.position LIMIT 1) m
    LOOP
        BEGIN
            PERFORM bikesched_start_holders(
                true, due.keep_history, ARRAY[due.id], ARRAY[bikesched_api_id()], ARRAY[due.start],
                ARRAY[due.start_payload]);
        EXCEPTION WHEN lock_not_available THEN
            skipped := skipped || due.address;
        END;
    END LOOP;
    RETURN skipped;
END $$;

-- A job has taken its first message from each of these addresses, so their ended holders can no longer be retried.
CREATE OR REPLACE FUNCTION bikesched_supersede_holders(addresses bytea[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE bikesched_mailbox_holders h SET superseded = true WHERE h.ctid = ANY (ARRAY(
        SELECT h.ctid FROM bikesched_mailbox_holders h
        WHERE h.address = ANY (addresses) AND NOT h.superseded AND h.ended_at IS NOT NULL FOR UPDATE SKIP LOCKED));
END $$;

-- The refusals to add to a plan for a retry: a job does not get back a mailbox that has gone to a later one.
CREATE OR REPLACE FUNCTION bikesched_mailbox_refusals(plan bikesched_retry_change[])
RETURNS bikesched_retry_change[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    resumed uuid[] := ARRAY(SELECT p.job_id FROM unnest(plan) p WHERE p.action IN ('resume', 'rewind'));
BEGIN
    RETURN ARRAY(
        SELECT DISTINCT (p.root, p.job_id, NULL, NULL, NULL, 'refuse',
                         CASE WHEN h.superseded THEN 'mailbox_read' ELSE 'mailbox_held' END,
                         NULL, NULL, NULL)::bikesched_retry_change
        FROM unnest(plan) p JOIN bikesched_mailbox_holders h ON h.job_id = ANY (ARRAY[p.job_id])
        WHERE p.action IN ('resume', 'rewind') AND (h.superseded OR (
            SELECT true FROM bikesched_mailbox_holders other
            WHERE other.address = h.address AND NOT other.superseded AND other.job_id <> h.job_id
              AND (other.ended_at IS NULL OR other.number > h.number AND other.job_id = ANY (resumed))
              AND other.started AND (h.started OR other.number > h.number) LIMIT 1)));
END $$;

-- These jobs were retried, and hold their mailboxes again.
CREATE OR REPLACE FUNCTION bikesched_hold_again(ids uuid[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE bikesched_mailbox_holders h SET ended_at = NULL, left_unread = NULL WHERE h.job_id = ANY (ids);
    IF FOUND THEN
        INSERT INTO bikesched_waits SELECT unnest(s.topics), s.job_id, s.name FROM bikesched_steps s
        WHERE s.job_id = ANY (ids) AND s.state = 'waiting' AND bikesched_has_mailbox(s.events)
        ON CONFLICT DO NOTHING;
    END IF;
END $$;

-- These jobs were deleted.
CREATE OR REPLACE FUNCTION bikesched_forget_holders(ids uuid[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    addresses bytea[];
BEGIN
    WITH forgotten AS (DELETE FROM bikesched_mailbox_holders h WHERE h.job_id = ANY (ids) RETURNING h.address)
    SELECT array_agg(address) INTO addresses FROM forgotten;
    PERFORM bikesched_forget_cursors(addresses);
END $$;

CREATE OR REPLACE FUNCTION bikesched_forget_cursors(addresses bytea[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM bikesched_mailbox_cursors c WHERE c.ctid = ANY (ARRAY(
        SELECT c.ctid FROM bikesched_mailbox_cursors c
        WHERE c.address = ANY (addresses) AND (SELECT true FROM bikesched_live_holder(c.address)) IS NULL
        FOR UPDATE SKIP LOCKED));
END $$;
