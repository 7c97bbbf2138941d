-- Storing new jobs and events. Each argument is a column; one that is NULL as a whole is NULL for every row.

-- Call this before acknowledging a row that an earlier transaction stored. A server restart cuts short that
-- transaction's wait for a synchronous standby, so the row may not be replicated yet. A commit waits for the standby
-- only if it has written something, so this writes an inbox entry that has no effect.
CREATE OR REPLACE FUNCTION bikesched_await_standby() RETURNS void LANGUAGE plpgsql :settings AS $$
BEGIN
    IF current_setting('synchronous_standby_names') <> '' THEN
        PERFORM bikesched_add_to_inbox('job', NULL, ARRAY[gen_random_uuid()]);
    END IF;
END $$;

-- It runs as its owner, so that roles need no grant on the sequence. A SQL function would be planned in each transaction.
CREATE OR REPLACE FUNCTION bikesched_next_serial() RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER :settings AS $$
BEGIN
    RETURN nextval('bikesched_serials');
END $$;

-- Reserves idempotency keys. Returns NULL if all were free. Otherwise, for each id, the job that now has its key:
-- itself, an earlier job, or NULL if it has no key.
CREATE OR REPLACE FUNCTION bikesched_reserve_keys(ids uuid[], names text[], keys text[])
RETURNS uuid[] LANGUAGE plpgsql AS $$
DECLARE
    digests bytea[] := ARRAY(SELECT bikesched_digest(unnest(names), unnest(keys)));
    wanted integer := cardinality(array_remove(digests, NULL));
    reserved integer;
    existing_ids uuid[];
BEGIN
    LOOP
        -- Insert in sorted order, so that two batches cannot deadlock.
        INSERT INTO bikesched_idempotency_keys
        SELECT digest, id FROM unnest(digests, ids) AS given (digest, id) WHERE digest IS NOT NULL ORDER BY digest, id
        ON CONFLICT DO NOTHING;
        GET DIAGNOSTICS reserved = ROW_COUNT;
        IF reserved = wanted THEN
            RETURN NULL;  -- all keys were free
        END IF;
        -- A statement of its own, to see the keys that the insert waited for.
        existing_ids := ARRAY(SELECT (SELECT k.job_id FROM bikesched_idempotency_keys k WHERE k.digest = given)
                         FROM unnest(digests) AS given);
        EXIT WHEN cardinality(array_remove(existing_ids, NULL)) = wanted;  -- else one was just deleted: try again
    END LOOP;
    RETURN existing_ids;
END $$;

-- Returns NULL if every job was created. Otherwise, for each id, NULL or the id of the job to use instead: the one that
-- has its idempotency key or unique key.
CREATE OR REPLACE FUNCTION bikesched_insert_jobs(
    -- `shared` is true in bikesched's own transaction, which serves many callers: it may lock jobs, but must not wait
    -- for an idempotency key.
    shared boolean,
    resent boolean,  -- an earlier try may have committed
    keep_history double precision,
    ids uuid[], payloads text[], names text[], queues text[] DEFAULT NULL, priorities integer[] DEFAULT NULL,
    delays double precision[] DEFAULT NULL, ats timestamptz[] DEFAULT NULL, attempts integer[] DEFAULT NULL,
    run_timeouts double precision[] DEFAULT NULL, idempotency_keys text[] DEFAULT NULL, refs text[] DEFAULT NULL,
    groups text[] DEFAULT NULL, unique_keys text[] DEFAULT NULL, debounces double precision[] DEFAULT NULL,
    debounce_limits double precision[] DEFAULT NULL,
    start_withins double precision[] DEFAULT NULL, metadatas text[] DEFAULT NULL, parent_ids uuid[] DEFAULT NULL,
    parent_steps text[] DEFAULT NULL, positions integer[] DEFAULT NULL, child_modes text[] DEFAULT NULL,
    recurrence_ids text[] DEFAULT NULL, occurrences text[] DEFAULT NULL,
    quiet boolean DEFAULT false  -- no notification: the caller claims them next, and notifies of any it leaves
) RETURNS uuid[] LANGUAGE plpgsql :settings AS $$
DECLARE
    moment timestamptz := bikesched_now();
    this_serial bigint := bikesched_next_serial();
    existing_ids uuid[];
    skipped boolean[];
    old_lock_timeout text;
    group_digests bytea[];
    unique_digests bytea[];
    digests_in_use bytea[];
    without_permits text[];
    only_lane text;
    folded_rows integer;
BEGIN
    IF NOT shared THEN
        quiet := bikesched_join_caller() OR quiet;
    END IF;
    IF queues IS NULL OR priorities IS NULL
       OR coalesce(array_position(queues, NULL), array_position(priorities, NULL)) > 0
    THEN
        -- The caller's process has no handler for these names, so use the defaults that the nodes declared.
        folded_rows := greatest(cardinality(names), cardinality(queues), cardinality(priorities));
        SELECT array_agg(coalesce(given.queue, h.queue, 'default')), array_agg(coalesce(given.priority, h.priority, 0))
        INTO queues, priorities
        FROM (SELECT unnest(bikesched_unfolded(names, folded_rows)), unnest(bikesched_unfolded(queues, folded_rows)),
                     unnest(bikesched_unfolded(priorities, folded_rows))) AS given (name, queue, priority)
        LEFT JOIN LATERAL (SELECT h.queue, h.priority FROM bikesched_handlers h WHERE h.name = given.name LIMIT 1) h ON true;
    END IF;
    -- Usually all jobs are due at once and share a lane, which is then computed only once.
    only_lane := CASE
        WHEN num_nonnulls(delays, ats, debounces, start_withins, groups, unique_keys,
                          array_position(child_modes, 'held')) = 0
         AND cardinality(names) + cardinality(queues) + cardinality(priorities) = 3
        THEN bikesched_lane(names[1], queues[1], priorities[1], 0, 0) END;
    IF cardinality(ids) > 1 THEN
        names := bikesched_unfolded(names, cardinality(ids));
        queues := bikesched_unfolded(queues, cardinality(ids));
        priorities := bikesched_unfolded(priorities, cardinality(ids));
        IF parent_ids IS NOT NULL THEN
            parent_ids := bikesched_unfolded(parent_ids, cardinality(ids));
            parent_steps := bikesched_unfolded(parent_steps, cardinality(ids));
            child_modes := bikesched_unfolded(child_modes, cardinality(ids));
        END IF;
    END IF;
    IF idempotency_keys IS NOT NULL THEN
        old_lock_timeout := current_setting('lock_timeout');
        PERFORM set_config('lock_timeout', '5ms', true) WHERE shared;
        existing_ids := bikesched_reserve_keys(ids, names, idempotency_keys);
        PERFORM set_config('lock_timeout', old_lock_timeout, true) WHERE shared;
    END IF;
    IF existing_ids IS NOT NULL OR resent THEN
        PERFORM bikesched_await_standby();
        skipped := ARRAY(
            SELECT coalesce(existing_id <> given, false)
                OR resent AND (SELECT true FROM bikesched_jobs j WHERE j.id = given) IS NOT NULL
            FROM unnest(ids, existing_ids) AS pair (given, existing_id));
    END IF;
    IF groups IS NOT NULL THEN
        -- Groups that take turns and have no limit need not wait for permits. A caller's transaction still leaves them
        -- to the inbox, as it must lock no turn.
        SELECT ARRAY(SELECT bikesched_digest(unnest(names), unnest(groups))),
               ARRAY(SELECT h.name FROM bikesched_fair_handlers() h WHERE shared AND NOT bikesched_has_group_limit(h))
        INTO group_digests, without_permits;
    END IF;
    IF unique_keys IS NOT NULL THEN
        unique_digests := ARRAY(SELECT bikesched_digest(unnest(names), unnest(unique_keys)));
        digests_in_use := CASE WHEN shared THEN bikesched_keys_in_use(unique_digests) ELSE unique_digests END;
    END IF;

    INSERT INTO bikesched_jobs (
        id, created_at, run_at, priority, state, name, queue, payload, gate, lane, wake_at, start_by,
        max_attempts, run_timeout, idempotency_key, reference, group_key, group_digest, unique_digest,
        debounced, parent_id, parent_step, position, detached, recurrence_id, occurrence, metadata, history, changed_in,
        debounce_limit, serial)
    SELECT id, moment, due, priority, 'scheduled', name, queue, payload, gate,
           coalesce(only_lane, CASE WHEN gate IS NULL AND due <= moment THEN
               bikesched_lane_for(bikesched_lane(name, queue, priority, 0, 0), priority, group_digest, true) END),
           CASE WHEN due > moment THEN due ELSE bikesched_after(moment, start_within) END,
           bikesched_after(greatest(due, moment), start_within),
           max_attempts, run_timeout, idempotency_key, reference, group_key, group_digest, unique_digest,
           debounce > 0, parent_id, parent_step, position, child_mode = 'detached', recurrence_id, occurrence::jsonb,
           metadata, keep_history * interval '1 second',
           CASE WHEN num_nonnulls(gate, parent_id, start_within, unique_digest) > 0 OR due > moment
                THEN pg_current_xact_id() END,
           debounce_limit, this_serial
    FROM (
        SELECT *,
               coalesce(at, bikesched_after(moment, coalesce(delay, least(debounce, debounce_limit))), moment) AS due,
               CASE WHEN child_mode = 'held' THEN 'map' WHEN digest_in_use IS NOT NULL THEN 'unique'
                    WHEN group_digest IS NULL THEN NULL
                    WHEN name <> ALL (without_permits) OR num_nonnulls(at, delay, start_within, parent_id, unique_digest) > 0
                    THEN 'group' END AS gate
        FROM (
            SELECT unnest(ids) AS id, unnest(payloads) AS payload, unnest(names) AS name,
                   unnest(queues) AS queue, unnest(priorities) AS priority, unnest(delays) AS delay,
                   unnest(ats) AS at, unnest(attempts) AS max_attempts, unnest(run_timeouts) AS run_timeout,
                   unnest(idempotency_keys) AS idempotency_key, unnest(refs) AS reference,
                   unnest(groups) AS group_key, unnest(group_digests) AS group_digest,
                   unnest(unique_digests) AS unique_digest, unnest(debounces) AS debounce,
                   unnest(debounce_limits) AS debounce_limit, unnest(digests_in_use) AS digest_in_use,
                   unnest(start_withins) AS start_within, unnest(metadatas) AS metadata,
                   unnest(parent_ids) AS parent_id, unnest(parent_steps) AS parent_step,
                   unnest(positions) AS position, unnest(child_modes) AS child_mode,
                   unnest(recurrence_ids) AS recurrence_id,
                   unnest(occurrences) AS occurrence, unnest(skipped) AS skip
        ) given
        WHERE skip IS NOT TRUE
        OFFSET 0  -- or `due` and `gate` are worked out again wherever they are used
    ) new_job;
    IF group_digests IS NOT NULL THEN
        PERFORM bikesched_keep_group_order(ids, group_digests, moment);
    END IF;

    IF only_lane IS NULL THEN
        -- Nodes count a timer's seconds from when the notification arrives, at the commit. A caller's own transaction
        -- may commit much later, so in that case they are told to check the timers at once.
        PERFORM bikesched_notify_enqueued(
            j.lane, max(j.priority), min(j.run_at),
            CASE WHEN shared OR min(j.wake_at) IS NULL THEN min(j.wake_at) ELSE moment END,
            array_agg(j.group_digest) FILTER (WHERE j.gate = 'group'), moment => moment)
        FROM bikesched_jobs j WHERE j.id = ANY (ids) GROUP BY j.lane;
    ELSIF FOUND AND NOT quiet THEN
        PERFORM bikesched_notify_lane(
            only_lane, bikesched_sort_key(priorities[1], moment), bikesched_last_key(priorities[1], moment));
    END IF;

    IF digests_in_use IS NOT NULL THEN
        RETURN bikesched_join_unique(ids, digests_in_use, existing_ids, shared);
    END IF;
    RETURN existing_ids;
END $$;

-- Returns NULL if every event was stored. Otherwise, for each id, NULL or the id of the event that holds its key.
CREATE OR REPLACE FUNCTION bikesched_insert_events(
    shared boolean, ids uuid[], names text[], keys text[], payloads text[], idempotency_keys text[], refs text[],
    ttls double precision[]
) RETURNS uuid[] LANGUAGE plpgsql :settings AS $$
DECLARE
    moment timestamptz := bikesched_now();
    this_serial bigint := bikesched_next_serial();
    old_lock_timeout text;
    topics bytea;
    digests bytea[];
BEGIN
    IF NOT shared THEN
        PERFORM bikesched_join_caller();
    END IF;
    IF idempotency_keys IS NOT NULL THEN
        digests := ARRAY(
            SELECT bikesched_digest(name, length(key) || ':' || key || idempotency_key)
            FROM unnest(names, keys, idempotency_keys) AS given (name, key, idempotency_key));
        old_lock_timeout := current_setting('lock_timeout');
        PERFORM set_config('lock_timeout', '5ms', true) WHERE shared;
    END IF;
    WITH inserted AS (
        INSERT INTO bikesched_events (
            id, published_at, expires_at, topic, name, key, payload, reference, idempotency_key, idempotency_digest,
            serial)
        SELECT id, moment, bikesched_after(moment, ttl), bikesched_digest(name, key), name, key, payload, reference,
               idempotency_key, digest, this_serial
        FROM (SELECT unnest(ids) AS id, unnest(names) AS name, unnest(keys) AS key, unnest(payloads) AS payload,
                     unnest(idempotency_keys) AS idempotency_key, unnest(digests) AS digest, unnest(refs) AS reference,
                     unnest(ttls) AS ttl) given
        ORDER BY digest, id
        ON CONFLICT DO NOTHING
        RETURNING topic
    )
    SELECT string_agg(topic, '') INTO topics FROM inserted;
    IF old_lock_timeout IS NOT NULL THEN
        PERFORM set_config('lock_timeout', old_lock_timeout, true);
    END IF;
    -- An entry holds up to 32 topics end to end, which saves writing, locking and deleting a row for each.
    PERFORM bikesched_add_to_inbox('event', CASE WHEN length(topics) <= 512 THEN ARRAY[topics] ELSE
        ARRAY(SELECT substr(topics, generate_series(1, length(topics), 512), 512)) END);
    IF length(topics) = 16 * cardinality(ids) THEN
        RETURN NULL;
    END IF;
    PERFORM bikesched_await_standby();
    RETURN ARRAY(SELECT (SELECT e.id FROM bikesched_events e WHERE e.idempotency_digest = digest)
                 FROM unnest(ids, digests) AS given (id, digest));
END $$;
