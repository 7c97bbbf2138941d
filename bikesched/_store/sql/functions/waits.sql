-- Settling the steps that wait: for an event, for children or for a time.

-- The topic (the digest of name and key) of each of a wait's events, and the address of each of its mailboxes.
CREATE OR REPLACE FUNCTION bikesched_topics(events jsonb) RETURNS bytea[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    topics bytea[];
BEGIN
    FOR n IN 0 .. jsonb_array_length(events) - 1 LOOP
        topics := topics || CASE WHEN events->n->3 IS NULL THEN bikesched_digest(events->n->>1, events->n->>2)
                                 ELSE bikesched_address(events->n->>1, events->n->>2) END;
    END LOOP;
    RETURN topics;
END $$;

-- Those of the named steps that still wait. OFFSET 0 forces one index lookup for each, even in a plan that was made
-- while the table was tiny.
CREATE OR REPLACE FUNCTION bikesched_waiting_steps(job_ids uuid[], names text[])
RETURNS SETOF bikesched_steps LANGUAGE sql STABLE AS $$
    SELECT s.* FROM unnest(job_ids, names) AS given (job_id, name)
    CROSS JOIN LATERAL (
        SELECT * FROM bikesched_steps s WHERE s.job_id = given.job_id AND s.name = given.name OFFSET 0) s
    WHERE s.state = 'waiting'
$$;

-- The earliest publication time of the events that a wait can take. An event may arrive just before its job is created.
CREATE OR REPLACE FUNCTION bikesched_earliest_event(since timestamptz, job_created_at timestamptz) RETURNS timestamptz
STABLE RETURN coalesce(since, job_created_at - interval '5 minutes');

-- The latest publication time of those events. One that exists before the deadline is in time, whatever its time says.
CREATE OR REPLACE FUNCTION bikesched_latest_event(deadline timestamptz, moment timestamptz) RETURNS timestamptz
IMMUTABLE RETURN CASE WHEN deadline <= moment THEN deadline ELSE 'infinity' END;

-- Why a wait with that `since` and `deadline` cannot take an event of its topic, or NULL if it can.
CREATE OR REPLACE FUNCTION bikesched_why_ineligible(
    published_at timestamptz, serial bigint, taken_at timestamptz, taken_serial bigint, expires_at timestamptz,
    since timestamptz, deadline timestamptz, job_created_at timestamptz, job_serial bigint, moment timestamptz
) RETURNS text
STABLE RETURN CASE
    WHEN published_at > bikesched_latest_event(deadline, moment) THEN 'too_late'
    WHEN published_at < bikesched_earliest_event(since, job_created_at)
         AND (since IS NULL AND serial > job_serial) IS NOT TRUE THEN 'too_early'
    WHEN since IS NULL AND coalesce(taken_serial < job_serial, taken_at < job_created_at) THEN 'taken_by_another'
    WHEN expires_at <= moment THEN 'expired' END;

-- The events of a topic that a wait may be able to take, oldest first: those within its times or, `by_serial`, those
-- that were published after its job was created. These are among the former, unless the clock has stepped back.
CREATE OR REPLACE FUNCTION bikesched_events_in_reach(
    wanted bytea, by_serial boolean, earliest timestamptz, latest timestamptz, job_serial bigint
) RETURNS TABLE (
    id uuid, serial bigint, published_at timestamptz, taken_at timestamptz, taken_serial bigint, expires_at timestamptz,
    payload text
) LANGUAGE sql STABLE AS $$
    (SELECT e.id, e.serial, e.published_at, e.taken_at, e.taken_serial, e.expires_at, e.payload
     FROM bikesched_events e WHERE NOT by_serial AND e.topic = wanted AND e.published_at BETWEEN earliest AND latest
     ORDER BY e.published_at, e.id OFFSET 0)
    UNION ALL
    (SELECT e.id, e.serial, e.published_at, e.taken_at, e.taken_serial, e.expires_at, e.payload
     FROM bikesched_events e WHERE by_serial AND e.topic = wanted AND e.serial > job_serial
     ORDER BY e.serial, e.id OFFSET 0)
$$;

-- Gives each wait the oldest eligible event that its job has not taken yet. A poll step takes no event, and is woken by
-- any new one. If two waits of one job pick the same event, the earlier step gets it and the other tries again.
-- Returns how many waits it has settled. The lock timeout is for a lock that is taken between the look at an event and
-- its update.
CREATE OR REPLACE FUNCTION bikesched_take_events(job_ids uuid[], names text[], moment timestamptz)
RETURNS integer LANGUAGE plpgsql SET lock_timeout = '250ms' AS $$
DECLARE
    contested boolean := true;
    unmarked uuid[];
    settled integer := 0;
BEGIN
    PERFORM bikesched_lock_shared('event payloads');  -- see bikesched_expire_event_payloads
    WHILE contested LOOP
        -- A sort or a function scan for each wait would cost more than its index lookups, so there is one for all.
        WITH oldest AS (
            SELECT DISTINCT ON (s.job_id, s.name)
                   s.job_id, s.name, s.kind, s.sequence, s.topics, s.events->(s.n / 2 - 1)->>0 AS label,
                   event.id, event.small_payload, event.untaken
            FROM (
                -- Two rows for each topic, one for each kind of scan.
                SELECT s.job_id, s.name, s.kind, s.sequence, s.topics, s.events, s.since, s.deadline, s.seen, job.*,
                       generate_series(2, 2 * cardinality(s.topics) + 1) AS n
                FROM bikesched_waiting_steps(job_ids, names) s
                CROSS JOIN LATERAL (
                    SELECT j.created_at, j.serial::bigint, j.restarts,
                           CASE WHEN bikesched_has_mailbox(s.events) THEN (
                               SELECT m.sent_at FROM bikesched_next_message(s.topics, s.deadline, moment) m)
                           END AS message_at
                    FROM bikesched_jobs j WHERE j.id = s.job_id OFFSET 0) job
                WHERE s.topics IS NOT NULL
            ) s
            CROSS JOIN LATERAL (
                SELECT e.id, e.serial, e.published_at, e.taken_at IS NULL AS untaken,
                       CASE WHEN NOT bikesched_is_large(octet_length(e.payload)) THEN e.payload END AS small_payload
                FROM bikesched_events_in_reach(
                    s.topics[s.n / 2], s.n % 2 = 1, bikesched_earliest_event(s.since, s.created_at),
                    bikesched_latest_event(s.deadline, moment), CASE WHEN s.since IS NULL THEN s.serial END) e
                WHERE CASE WHEN bikesched_why_ineligible(
                               e.published_at, e.serial, e.taken_at, e.taken_serial, e.expires_at, s.since,
                               s.deadline, s.created_at, s.serial, moment) IS NOT NULL THEN false
                           WHEN s.kind = 'poll' THEN e.id <> ALL (coalesce(s.seen, '{}'))
                           WHEN e.published_at > s.message_at THEN false  -- an older message goes first
                           WHEN s.restarts > 0 AND (SELECT true FROM bikesched_events_taken_earlier t
                                                    WHERE t.job_id = s.job_id AND t.event_id = e.id) THEN false
                           ELSE (SELECT true FROM bikesched_steps took
                                 WHERE took.job_id = s.job_id AND took.event_id = e.id) IS NULL END
                LIMIT 1
            ) event
            ORDER BY s.job_id, s.name, event.serial NULLS FIRST, event.published_at, event.id, s.n
        ), candidate AS (
            SELECT *, row_number() OVER (PARTITION BY job_id, id, kind = 'poll' ORDER BY sequence) AS rank FROM oldest
        ), won AS (
            SELECT * FROM candidate WHERE rank = 1
        ), taken AS (
            UPDATE bikesched_steps s
            SET state = 'succeeded', ended_at = moment, wake_at = NULL,
                result = won.small_payload, label = won.label, event_id = won.id
            FROM won
            WHERE s.job_id = ANY (ARRAY[won.job_id]) AND s.name BETWEEN won.name AND won.name AND won.kind <> 'poll'
        ), kept AS (
            INSERT INTO bikesched_event_payloads
            SELECT e.id, e.payload FROM bikesched_events e
            WHERE e.id = ANY (ARRAY(SELECT id FROM won WHERE small_payload IS NULL AND kind <> 'poll'))
              AND (SELECT true FROM bikesched_event_payloads p WHERE p.event_id = e.id) IS NULL
            ORDER BY e.id  -- so that two nodes which deliver the same events cannot deadlock
            ON CONFLICT DO NOTHING
        ), woken AS (
            UPDATE bikesched_steps s
            SET state = 'due', wake_at = NULL,
                seen = ARRAY(SELECT e.id FROM bikesched_events e WHERE e.topic = s.topics[1])
            FROM won
            WHERE s.job_id = ANY (ARRAY[won.job_id]) AND s.name BETWEEN won.name AND won.name AND won.kind = 'poll'
        ), marked AS (
            UPDATE bikesched_events e SET taken_at = moment, taken_serial = (SELECT bikesched_next_serial())
            WHERE e.id = ANY (ARRAY(SELECT id FROM won WHERE untaken AND kind <> 'poll')) AND e.taken_at IS NULL
              -- A row whose xmax is 0 has never been locked, which saves locking it first.
              AND (e.xmax = 0
                   OR (SELECT true FROM bikesched_events own WHERE own.id = e.id FOR NO KEY UPDATE SKIP LOCKED))
            RETURNING e.id
        ), deleted_waits AS (
            DELETE FROM bikesched_waits w USING won
            WHERE w.topic = ANY (won.topics) AND w.job_id BETWEEN won.job_id AND won.job_id
              AND w.step = ANY (ARRAY[won.name])
        )
        SELECT coalesce(bool_or(rank > 1), false), settled + count(*) FILTER (WHERE rank = 1),
               array_agg(id) FILTER (WHERE untaken AND kind <> 'poll' AND id NOT IN (TABLE marked))
        INTO contested, settled, unmarked FROM candidate;
        IF unmarked IS NOT NULL THEN
            PERFORM bikesched_add_to_inbox('taken', NULL, unmarked);
        END IF;
    END LOOP;
    RETURN settled;
END $$;

-- Marks events that were locked when a job first took them. Returns those that still are.
CREATE OR REPLACE FUNCTION bikesched_mark_taken(ids uuid[]) RETURNS uuid[] LANGUAGE plpgsql AS $$
BEGIN
    UPDATE bikesched_events e SET taken_at = bikesched_now(), taken_serial = (SELECT bikesched_next_serial())
    WHERE e.id = ANY (ARRAY(
        SELECT e.id FROM bikesched_events e WHERE e.id = ANY (ids) AND e.taken_at IS NULL
        FOR NO KEY UPDATE SKIP LOCKED));
    RETURN ARRAY(SELECT e.id FROM bikesched_events e WHERE e.id = ANY (ids) AND e.taken_at IS NULL);
END $$;

-- Decides the named waits where an event, their children or the clock allows. Callers hold the jobs' locks.
-- Returns false if any of them may still wait.
CREATE OR REPLACE FUNCTION bikesched_settle(job_ids uuid[], names text[]) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := bikesched_now();
    needs record;
BEGIN
    SELECT count(*) AS waits, bool_or(s.topics IS NOT NULL AND s.kind <> 'receive') AS events,
           bool_or(bikesched_has_mailbox(s.events)) AS messages, bool_or(s.children IS NOT NULL) AS children,
           bool_or(s.wake_at <= moment) AS clock, bool_or(bikesched_waits_for_limit(s.state, s.kind, s.wake_at)) AS limits
    INTO needs FROM bikesched_waiting_steps(job_ids, names) s;
    IF needs.waits = (CASE WHEN needs.events THEN bikesched_take_events(job_ids, names, moment) ELSE 0 END) THEN
        RETURN true;
    END IF;
    IF needs.messages THEN
        PERFORM bikesched_wake_receivers(job_ids, names, moment);
    END IF;
    IF needs.children THEN
        PERFORM bikesched_settle_children(s, moment)
        FROM bikesched_waiting_steps(job_ids, names) s WHERE s.children IS NOT NULL;
    END IF;
    IF needs.limits THEN
        PERFORM bikesched_settle_limit_waits(job_ids, names);
    END IF;
    IF needs.clock THEN
        WITH expired AS (
            UPDATE bikesched_steps s
            SET wake_at = NULL, ended_at = CASE WHEN next.state <> 'due' THEN moment END, state = next.state
            FROM bikesched_waiting_steps(job_ids, names) p, LATERAL (SELECT CASE
                WHEN p.kind = 'sleep' THEN 'succeeded'
                WHEN p.kind IN ('event', 'any_event', 'receive') OR p.children IS NOT NULL THEN 'timed_out'
                ELSE 'due' END) AS next (state)
            WHERE s.job_id = ANY (ARRAY[p.job_id]) AND s.name BETWEEN p.name AND p.name AND p.wake_at <= moment
            RETURNING s.job_id, s.name, s.topics, s.children
        ), deleted_waits AS (
            DELETE FROM bikesched_waits w USING expired x
            WHERE w.topic = ANY (x.topics) AND w.job_id BETWEEN x.job_id AND x.job_id AND w.step = ANY (ARRAY[x.name])
        )
        SELECT array_agg(job_id) AS parents, array_agg(name) AS steps INTO needs FROM expired WHERE children ? 'owned';
        PERFORM bikesched_add_to_inbox('orphans', NULL, needs.parents, needs.steps);
    END IF;
    RETURN false;
END $$;
