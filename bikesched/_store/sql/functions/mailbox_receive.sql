-- Taking messages, and giving them back. Callers hold the jobs' locks. A step's `seen` has the message that it took.

-- Gives each of these waits, which their handlers have just written, the first message of its mailboxes. If two pick
-- the same, the earlier step gets it and the other tries again. A locked message is not overtaken: its wait gets none.
-- Nor do the waits for large messages past a batch's worth, or a first take whose holder's row is locked.
-- bikesched_wake_receivers has those written again.
CREATE OR REPLACE FUNCTION bikesched_take_messages(job_ids uuid[], names text[], moment timestamptz)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    waits record;
    round record;
BEGIN
    SELECT bool_or(s.kind = 'any_event') AS have_events, bool_or(s.event_id IS NOT NULL) AS had_events,
           bool_or(EXISTS (
               SELECT FROM unnest(s.topics) AS wanted (address)
               WHERE (SELECT true FROM bikesched_mailbox_holders h
                      WHERE h.job_id = s.job_id AND h.address = wanted.address) IS NULL)) AS have_new_mailboxes
    INTO waits FROM bikesched_waiting_steps(job_ids, names) s;
    IF waits.have_new_mailboxes THEN
        PERFORM bikesched_hold_mailboxes(job_ids, names, moment);
    END IF;
    IF waits.had_events THEN  -- the wait took an event just before this write, which its handler was never given
        UPDATE bikesched_steps s SET event_id = NULL FROM unnest(job_ids, names) AS given (job_id, name)
        WHERE s.job_id = ANY (ARRAY[given.job_id]) AND s.name BETWEEN given.name AND given.name;
    END IF;
    IF waits.have_events THEN
        PERFORM bikesched_take_events(job_ids, names, moment);
    END IF;
    LOOP
        WITH candidate AS (
            SELECT s.job_id, s.name, s.topics, s.events->(m.choice - 1)->>0 AS label, m.id,
                   s.topics[m.choice] AS wanted,
                   row_number() OVER (PARTITION BY m.id ORDER BY s.started_at, s.sequence) AS rank,
                   sum(m.size) FILTER (WHERE bikesched_is_large(m.size)) OVER (ORDER BY m.id ROWS UNBOUNDED PRECEDING)
                       - m.size AS bytes_before, m.size
            FROM bikesched_waiting_steps(job_ids, names) s, bikesched_next_message(s.topics, s.deadline, moment) m
        ), taken AS (
            UPDATE bikesched_messages m
            SET taken_at = moment, taken_by = c.job_id, step = c.name, expires_at = greatest(m.resent_until, moment)
            FROM candidate c
            WHERE m.id = ANY (ARRAY[c.id]) AND c.rank = 1
              AND (NOT bikesched_is_large(c.size) OR c.bytes_before < bikesched_batch_bytes())
              AND (SELECT h.first_taken IS NOT NULL OR (
                       SELECT true FROM bikesched_mailbox_holders own WHERE own.ctid = h.ctid FOR UPDATE SKIP LOCKED)
                   FROM bikesched_mailbox_holders h WHERE h.job_id = c.job_id AND h.address = c.wanted)
              AND (SELECT own.taken_at IS NULL FROM bikesched_messages own WHERE own.id = c.id FOR UPDATE SKIP LOCKED)
            RETURNING c.*, m.payload, m.address, m.position
        ), recorded AS (
            UPDATE bikesched_steps s
            SET state = 'succeeded', ended_at = moment, wake_at = NULL, wave = NULL,
                result = t.payload, label = t.label, seen = ARRAY[t.id]
            FROM taken t WHERE s.job_id = ANY (ARRAY[t.job_id]) AND s.name BETWEEN t.name AND t.name
        ), deleted_waits AS (
            DELETE FROM bikesched_waits w USING taken t
            WHERE w.topic = ANY (t.topics) AND w.job_id BETWEEN t.job_id AND t.job_id AND w.step = ANY (ARRAY[t.name])
        ), first_takes AS (
            UPDATE bikesched_mailbox_holders h SET first_taken = t.position FROM taken t
            WHERE h.job_id = ANY (ARRAY[t.job_id]) AND h.address BETWEEN t.address AND t.address
              AND h.first_taken IS NULL
            RETURNING h.address
        )
        SELECT (NOT bool_or(bikesched_is_large(t.size)) AND (SELECT bool_or(c.rank > 1) FROM candidate c)) IS TRUE
                   AS contested,
               ARRAY(TABLE first_takes) AS newly_read,
               -- A cursor moves after one take in 50, so that it costs few writes and lags by few entries.
               array_agg((t.address, t.position)::bikesched_mailbox_cursors) FILTER (WHERE random() < 0.02) AS cursors
        INTO round FROM taken t;
        IF round.newly_read <> '{}' THEN
            PERFORM bikesched_supersede_holders(round.newly_read);
        END IF;
        IF round.cursors IS NOT NULL THEN
            PERFORM bikesched_advance_cursor(c.address, c.position) FROM unnest(round.cursors) c;
        END IF;
        EXIT WHEN NOT round.contested;
    END LOOP;
END $$;

-- Makes those of these waits due that have a message to take. Their handlers then write them again.
CREATE OR REPLACE FUNCTION bikesched_wake_receivers(job_ids uuid[], names text[], moment timestamptz)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH woken AS (
        UPDATE bikesched_steps s SET state = 'due', wake_at = NULL
        FROM bikesched_waiting_steps(job_ids, names) p, bikesched_next_message(p.topics, p.deadline, moment)
        WHERE s.job_id = ANY (ARRAY[p.job_id]) AND s.name BETWEEN p.name AND p.name AND bikesched_has_mailbox(p.events)
        RETURNING s.job_id, s.name, s.topics
    )
    DELETE FROM bikesched_waits w USING woken s
    WHERE w.topic = ANY (s.topics) AND w.job_id BETWEEN s.job_id AND s.job_id AND w.step = ANY (ARRAY[s.name]);
END $$;

-- Locks the free rows that giving back these steps' messages would change. Returns the jobs for which one is not free.
CREATE OR REPLACE FUNCTION bikesched_skip_locked_takes(job_ids uuid[], names text[]) RETURNS uuid[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT given.job_id FROM unnest(job_ids, names) AS given (job_id, name) CROSS JOIN LATERAL (
            SELECT m.id, m.address FROM bikesched_messages m WHERE m.id = (
                SELECT s.seen[1] FROM bikesched_steps s WHERE s.job_id = given.job_id AND s.name = given.name) OFFSET 0) m
        WHERE (SELECT true FROM bikesched_messages own WHERE own.id = m.id FOR UPDATE SKIP LOCKED) IS NULL
           OR bikesched_holder_is_locked(given.job_id)
           OR (SELECT true FROM bikesched_mailbox_cursors c WHERE c.address = m.address FOR UPDATE SKIP LOCKED)
              IS DISTINCT FROM (SELECT true FROM bikesched_mailbox_cursors c WHERE c.address = m.address));
END $$;

-- Takes steps that have just been written. Those that were waits for a message, and were interrupted, stop waiting and
-- give back what they took.
CREATE OR REPLACE FUNCTION bikesched_give_back(job_ids uuid[], names text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    given_back uuid[];
BEGIN
    WITH interrupted AS MATERIALIZED (
        SELECT s.* FROM unnest(job_ids, names) AS given (job_id, name) CROSS JOIN LATERAL (
            SELECT s.job_id, s.name, s.state, s.events, s.topics, s.seen FROM bikesched_steps s
            WHERE s.job_id = given.job_id AND s.name = given.name OFFSET 0) s
        WHERE s.state = 'due' AND bikesched_has_mailbox(s.events)
    ), emptied AS (
        UPDATE bikesched_steps s SET seen = NULL, event_id = NULL, label = NULL, wave = NULL FROM interrupted i
        WHERE s.job_id = ANY (ARRAY[i.job_id]) AND s.name BETWEEN i.name AND i.name
          AND num_nonnulls(s.seen, s.event_id) > 0
    ), deleted_waits AS (
        DELETE FROM bikesched_waits w USING interrupted i
        WHERE w.topic = ANY (i.topics) AND w.job_id BETWEEN i.job_id AND i.job_id AND w.step = ANY (ARRAY[i.name])
    )
    SELECT array_agg(i.seen[1]) INTO given_back FROM interrupted i WHERE i.seen IS NOT NULL;
    PERFORM bikesched_put_back(given_back);
END $$;

-- Makes these taken messages unread. A message keeps its position, and so is the first again.
CREATE OR REPLACE FUNCTION bikesched_put_back(ids uuid[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    returned record;
BEGIN
    PERFORM bikesched_keep_cursors(ARRAY(SELECT m.address FROM bikesched_messages m WHERE m.id = ANY (ids)));
    WITH old AS MATERIALIZED (
        SELECT m.id, m.address, m.position, m.taken_by FROM bikesched_messages m
        WHERE m.id = ANY (ids) AND m.payload IS NOT NULL
    ), unread AS (
        UPDATE bikesched_messages m SET taken_at = NULL, taken_by = NULL, step = NULL, expires_at = m.ttl_ends_at
        WHERE m.id = ANY (ARRAY(SELECT id FROM old))
    ), cursors AS (
        UPDATE bikesched_mailbox_cursors c SET position = first.position
        FROM (SELECT address, min(position) AS position FROM old GROUP BY address) first
        WHERE c.address = ANY (ARRAY[first.address]) AND c.position > first.position
    ), holders AS (
        UPDATE bikesched_mailbox_holders h SET first_taken = NULL FROM old
        WHERE h.job_id = ANY (ARRAY[old.taken_by]) AND h.first_taken = old.position
    )
    SELECT array_agg(address) AS addresses, array_agg(taken_by) AS takers INTO returned FROM old;
    PERFORM bikesched_announce_messages(returned.addresses, true), bikesched_forget_doubts(returned.takers, ids);
END $$;
