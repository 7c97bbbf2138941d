-- Storing new jobs and events. Each argument is a column; one that is NULL as a whole is NULL for every row.

-- Before acknowledging a row that an earlier transaction stored. A restart ends that one's wait for a synchronous
-- standby, and a commit waits only if it has written something. So this writes, and the standby must catch up.
CREATE OR REPLACE FUNCTION bikesched_await_standby() RETURNS void LANGUAGE plpgsql :settings AS $$
BEGIN
    IF current_setting('synchronous_standby_names') <> '' THEN
        PERFORM bikesched_post('job', NULL, ARRAY[gen_random_uuid()]);
    END IF;
END $$;

-- For each id, the job that holds its idempotency key from now on: itself, an earlier one, or NULL if it has no key.
CREATE OR REPLACE FUNCTION bikesched_reserve_keys(ids uuid[], names text[], keys text[]) RETURNS uuid[] LANGUAGE plpgsql AS $$
DECLARE
    digests bytea[] := ARRAY(SELECT bikesched_digest(unnest(names), unnest(keys)));
    wanted integer := cardinality(array_remove(digests, NULL));
    reserved integer;
    holders uuid[];
BEGIN
    LOOP
        -- Sorted, so that two batches never hold each other's keys.
        INSERT INTO bikesched_idempotency_keys
        SELECT digest, id FROM unnest(digests, ids) AS given (digest, id) WHERE digest IS NOT NULL ORDER BY digest, id
        ON CONFLICT DO NOTHING;
        GET DIAGNOSTICS reserved = ROW_COUNT;
        IF reserved = wanted THEN
            RETURN NULL;  -- no key had a job
        END IF;
        -- A statement of its own, to see the keys that the insert waited for.
        holders := ARRAY(SELECT (SELECT k.job_id FROM bikesched_idempotency_keys k WHERE k.digest = given)
                         FROM unnest(digests) AS given);
        EXIT WHEN cardinality(array_remove(holders, NULL)) = wanted;  -- else a holder was deleted just now
    END LOOP;
    RETURN holders;
END $$;

-- Returns NULL if every job was created. Otherwise, for each id, NULL or the id of the job that stands for it.
CREATE OR REPLACE FUNCTION bikesched_insert_jobs(
    shared boolean,  -- the transaction is the engine's and serves many callers: it may lock jobs, but waits for no key
    resent boolean,  -- an earlier try may have committed
    keep_history double precision,
    ids uuid[], payloads text[], names text[], queues text[] DEFAULT NULL, priorities integer[] DEFAULT NULL,
    delays double precision[] DEFAULT NULL, ats timestamptz[] DEFAULT NULL, attempts integer[] DEFAULT NULL,
    run_timeouts double precision[] DEFAULT NULL, idempotency_keys text[] DEFAULT NULL, refs text[] DEFAULT NULL,
    groups text[] DEFAULT NULL, unique_keys text[] DEFAULT NULL, debounces double precision[] DEFAULT NULL,
    start_withins double precision[] DEFAULT NULL, metadatas text[] DEFAULT NULL, parent_ids uuid[] DEFAULT NULL,
    parent_steps text[] DEFAULT NULL, positions integer[] DEFAULT NULL, ties text[] DEFAULT NULL,
    recurrence_ids text[] DEFAULT NULL, occurrences text[] DEFAULT NULL,
    quiet boolean DEFAULT false  -- the caller is about to claim them, and announces any that it leaves
) RETURNS uuid[] LANGUAGE plpgsql :settings AS $$
DECLARE
    moment timestamptz := bikesched_now();
    holders uuid[];
    skipped boolean[];
    patience text;
    group_digests bytea[];
    unique_digests bytea[];
    -- Mostly all are due at once and in one lane, which then need not be worked out for each.
    only_lane text := CASE
        WHEN num_nonnulls(delays, ats, debounces, start_withins, groups, unique_keys, array_position(ties, 'held')) = 0
         AND cardinality(names) + cardinality(queues) + cardinality(priorities) = 3
        THEN bikesched_lane(names[1], queues[1], priorities[1], 0, 0) END;
BEGIN
    IF cardinality(ids) > 1 THEN
        names := bikesched_unfolded(names, cardinality(ids));
        queues := bikesched_unfolded(queues, cardinality(ids));
        priorities := bikesched_unfolded(priorities, cardinality(ids));
        IF parent_ids IS NOT NULL THEN
            parent_ids := bikesched_unfolded(parent_ids, cardinality(ids));
            parent_steps := bikesched_unfolded(parent_steps, cardinality(ids));
            ties := bikesched_unfolded(ties, cardinality(ids));
        END IF;
    END IF;
    IF idempotency_keys IS NOT NULL THEN
        patience := current_setting('lock_timeout');
        PERFORM set_config('lock_timeout', '5ms', true) WHERE shared;
        holders := bikesched_reserve_keys(ids, names, idempotency_keys);
        PERFORM set_config('lock_timeout', patience, true) WHERE shared;
    END IF;
    IF holders IS NOT NULL OR resent THEN
        PERFORM bikesched_await_standby();
        skipped := ARRAY(
            SELECT coalesce(holder <> given, false)
                OR resent AND (SELECT true FROM bikesched_jobs j WHERE j.id = given) IS NOT NULL
            FROM unnest(ids, holders) AS pair (given, holder));
    END IF;
    IF queues IS NULL OR priorities IS NULL
       OR coalesce(array_position(queues, NULL), array_position(priorities, NULL)) > 0
    THEN
        -- Named by a plain string, with no handler in the caller's process: the handler's own defaults apply.
        SELECT array_agg(coalesce(given.queue, h.queue, 'default') ORDER BY n),
               array_agg(coalesce(given.priority, h.priority, 0) ORDER BY n) INTO queues, priorities
        FROM unnest(names, queues, priorities) WITH ORDINALITY AS given (name, queue, priority, n)
        LEFT JOIN bikesched_handlers h ON h.name = ANY (ARRAY[given.name]);
    END IF;
    IF groups IS NOT NULL THEN
        group_digests := ARRAY(SELECT bikesched_digest(unnest(names), unnest(groups)));
    END IF;
    IF unique_keys IS NOT NULL THEN
        unique_digests := ARRAY(SELECT bikesched_digest(unnest(names), unnest(unique_keys)));
    END IF;

    INSERT INTO bikesched_jobs (
        id, created_at, run_at, priority, state, name, queue, payload, gate, lane, wake_at, start_by,
        max_attempts, run_timeout, idempotency_key, reference, group_key, group_digest, unique_digest,
        debounced, parent_id, parent_step, position, detached, recurrence_id, occurrence, metadata, history)
    SELECT id, moment, due, priority, 'scheduled', name, queue, payload, gate,
           coalesce(only_lane,
                    CASE WHEN gate IS NULL AND due <= moment THEN bikesched_lane(name, queue, priority, 0, 0) END),
           CASE WHEN due > moment THEN due ELSE bikesched_after(moment, start_within) END,
           bikesched_after(greatest(due, moment), start_within),
           max_attempts, run_timeout, idempotency_key, reference, group_key, group_digest, unique_digest,
           debounce > 0, parent_id, parent_step, position, tie = 'detached', recurrence_id, occurrence::jsonb,
           metadata, keep_history * interval '1 second'
    FROM (
        SELECT *, coalesce(at, bikesched_after(moment, coalesce(delay, debounce)), moment) AS due,
               CASE WHEN tie = 'held' THEN 'map' WHEN unique_digest IS NOT NULL THEN 'unique'
                    WHEN group_digest IS NOT NULL THEN 'group' END AS gate
        FROM (
            SELECT unnest(ids) AS id, unnest(payloads) AS payload, unnest(names) AS name,
                   unnest(queues) AS queue, unnest(priorities) AS priority, unnest(delays) AS delay,
                   unnest(ats) AS at, unnest(attempts) AS max_attempts, unnest(run_timeouts) AS run_timeout,
                   unnest(idempotency_keys) AS idempotency_key, unnest(refs) AS reference,
                   unnest(groups) AS group_key, unnest(group_digests) AS group_digest,
                   unnest(unique_digests) AS unique_digest, unnest(debounces) AS debounce,
                   unnest(start_withins) AS start_within, unnest(metadatas) AS metadata,
                   unnest(parent_ids) AS parent_id, unnest(parent_steps) AS parent_step,
                   unnest(positions) AS position, unnest(ties) AS tie, unnest(recurrence_ids) AS recurrence_id,
                   unnest(occurrences) AS occurrence, unnest(skipped) AS skip
        ) given
        WHERE skip IS NOT TRUE
    ) draft;

    IF only_lane IS NULL THEN
        -- Nodes count a timer's seconds from the commit. A caller's may come at any time, so then they look at once.
        PERFORM bikesched_announce(j.lane, max(j.priority), min(j.run_at),
                                   CASE WHEN shared OR min(j.wake_at) IS NULL THEN min(j.wake_at) ELSE moment END,
                                   array_agg(j.group_digest) FILTER (WHERE j.gate = 'group'))
        FROM bikesched_jobs j WHERE j.id = ANY (ids) GROUP BY j.lane;
    ELSIF FOUND AND NOT quiet THEN
        PERFORM bikesched_notify_lane(only_lane, bikesched_sort_key(priorities[1], moment));
    END IF;

    IF unique_digests IS NOT NULL THEN
        RETURN bikesched_join_unique(ids, unique_digests, holders, shared);
    END IF;
    RETURN holders;
END $$;

-- Returns NULL if every event was stored. Otherwise, for each id, NULL or the id of the event that holds its key.
CREATE OR REPLACE FUNCTION bikesched_insert_events(
    shared boolean, ids uuid[], names text[], keys text[], payloads text[], idempotency_keys text[], refs text[],
    ttls double precision[]
) RETURNS uuid[] LANGUAGE plpgsql :settings AS $$
DECLARE
    moment timestamptz := bikesched_now();
    patience text;
    topics bytea[];
    digests bytea[];
BEGIN
    IF idempotency_keys IS NOT NULL THEN
        digests := ARRAY(
            SELECT bikesched_digest(name, length(key) || ':' || key || idempotency_key)
            FROM unnest(names, keys, idempotency_keys) AS given (name, key, idempotency_key));
        patience := current_setting('lock_timeout');
        PERFORM set_config('lock_timeout', '5ms', true) WHERE shared;
    END IF;
    WITH inserted AS (
        INSERT INTO bikesched_events (
            id, published_at, expires_at, topic, name, key, payload, reference, idempotency_key, idempotency_digest)
        SELECT id, moment, bikesched_after(moment, ttl), bikesched_digest(name, key), name, key, payload, reference,
               idempotency_key, digest
        FROM (SELECT unnest(ids) AS id, unnest(names) AS name, unnest(keys) AS key, unnest(payloads) AS payload,
                     unnest(idempotency_keys) AS idempotency_key, unnest(digests) AS digest, unnest(refs) AS reference,
                     unnest(ttls) AS ttl) given
        ORDER BY digest, id
        ON CONFLICT DO NOTHING
        RETURNING topic
    )
    SELECT array_agg(topic) INTO topics FROM inserted;
    IF patience IS NOT NULL THEN
        PERFORM set_config('lock_timeout', patience, true);
    END IF;
    PERFORM bikesched_post('event', topics);
    IF cardinality(topics) = cardinality(ids) THEN
        RETURN NULL;
    END IF;
    PERFORM bikesched_await_standby();
    RETURN ARRAY(SELECT (SELECT e.id FROM bikesched_events e WHERE e.idempotency_digest = digest)
                 FROM unnest(ids, digests) AS given (id, digest));
END $$;
