-- Waking jobs: because of something in the inbox, or because their time has come.

-- Takes jobs whose timers fired while their steps were locked. If one still waits, the clock has stepped back since.
CREATE OR REPLACE FUNCTION bikesched_restore_timers(ids uuid[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    earliest timestamptz;
BEGIN
    WITH restored AS (
        UPDATE bikesched_jobs j SET changed_in = pg_current_xact_id(), wake_at = (
            SELECT min(s.wake_at) FROM bikesched_steps s WHERE s.job_id = j.id AND s.name = ANY (j.awaiting))
        WHERE j.id = ANY (ids) AND j.awaiting IS NOT NULL RETURNING j.wake_at
    )
    SELECT min(wake_at) INTO earliest FROM restored;
    PERFORM bikesched_notify_timer('timer', earliest);
END $$;

-- Settles the waits of these locked jobs, and enqueues those that now have something to do. A job whose step
-- another transaction has locked is left to the inbox. Returns whether there was such a job. The lock timeout is for a
-- lock that is taken between the look at a step and its change.
CREATE OR REPLACE FUNCTION bikesched_wake(ids uuid[]) RETURNS boolean LANGUAGE plpgsql SET lock_timeout = '250ms' AS $$
DECLARE
    job_ids uuid[];
    names text[];
    woken uuid[];
    without_timer uuid[];
    may_be_locked boolean;
    skipped uuid[];
BEGIN
    -- A row whose xmax is 0 has never been locked. Nearly all are so, which saves locking them before their change.
    SELECT array_agg(j.id), array_agg(j.step), bool_or((
        SELECT s.xmax <> 0 OR s.topics IS NOT NULL AND EXISTS (
            SELECT FROM bikesched_waits w
            WHERE w.topic = ANY (s.topics) AND w.job_id BETWEEN j.id AND j.id AND w.xmax <> 0)
        FROM bikesched_steps s WHERE s.job_id = j.id AND s.name = j.step)),
           array_agg(j.id) FILTER (WHERE j.wake_at IS NULL AND j.run_at IS NOT NULL)
    INTO job_ids, names, may_be_locked, without_timer
    FROM (SELECT j.id, j.wake_at, j.run_at, unnest(j.awaiting) AS step FROM bikesched_jobs j WHERE j.id = ANY (ids)) j;
    IF job_ids IS NOT NULL THEN
        skipped := CASE WHEN may_be_locked THEN bikesched_skip_locked_steps(job_ids, names) END;
        IF bikesched_return_to_inbox('job', NULL, skipped) THEN
            -- Their timers would fire without pause. The inbox looks at the clock too.
            UPDATE bikesched_jobs j SET wake_at = NULL WHERE j.id = ANY (skipped) AND j.wake_at <= bikesched_now();
            PERFORM bikesched_wake(bikesched_without(ids, skipped));
            RETURN true;
        END IF;
        IF bikesched_settle(job_ids, names) THEN
            woken := ARRAY(SELECT DISTINCT unnest(job_ids));
        ELSE
            woken := ARRAY(SELECT DISTINCT job_id FROM (
                SELECT unnest(job_ids) EXCEPT ALL SELECT s.job_id FROM bikesched_waiting_steps(job_ids, names) s
            ) AS settled (job_id));
        END IF;
        PERFORM bikesched_enqueue(woken, array_fill(bikesched_now(), ARRAY[cardinality(woken)]));
        IF without_timer IS NOT NULL THEN
            PERFORM bikesched_restore_timers(without_timer);
        END IF;
    END IF;
    RETURN false;
END $$;

-- Tells those of these jobs that are running to look at their waits. A notification holds 8,000 bytes.
CREATE OR REPLACE FUNCTION bikesched_notify_running_waiters(ids uuid[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM bikesched_notify(E'events\n' || string_agg(id::text, E'\n')) FROM (
        SELECT j.id, row_number() OVER () / 200 AS page FROM bikesched_jobs j
        WHERE j.id = ANY (ids) AND j.node_id IS NOT NULL) running
    GROUP BY page;
END $$;

-- Works off a batch of the inbox. What cannot be done now goes back into it, and only a call `with_put_off` tries
-- that again.
-- Returns 'more' if it should be called again at once, 'blocked' if after a pause, 'shared' if the rest is with another
-- transaction, which may yet fail, 'busy' if it is done but events come thick and fast, and otherwise 'done'.
CREATE OR REPLACE FUNCTION bikesched_process_inbox(batch integer DEFAULT 1000, with_put_off boolean DEFAULT true)
RETURNS text LANGUAGE plpgsql :settings AS $$
DECLARE
    entries bikesched_inbox[];
    by_kind record;
    topics bytea[];
    candidates uuid[];
    locked uuid[];
    unfinished bytea[];
    skipped bytea[];
    more boolean;
    passed_over boolean;
    blocked boolean := false;
BEGIN
    SELECT * INTO entries, more, passed_over FROM bikesched_take_inbox_entries(batch, with_put_off);
    IF entries IS NULL THEN
        RETURN CASE WHEN passed_over THEN 'shared' ELSE 'done' END;
    END IF;
    SELECT array_agg(digest) FILTER (WHERE kind IN ('message', 'unannounced')) AS addresses,
           string_agg(digest, '') FILTER (WHERE kind = 'event') AS topics,
           array_agg(digest) FILTER (WHERE kind = 'unannounced') AS unannounced,
           array_agg(DISTINCT digest) FILTER (WHERE kind = 'successor') AS successors,
           array_agg(DISTINCT digest) FILTER (WHERE kind = 'group') AS groups,
           array_agg(digest) FILTER (WHERE kind = 'unique') AS unique_keys,
           array_agg(job_id) FILTER (WHERE kind IN ('job', 'child')) AS jobs,
           array_agg(job_id) FILTER (WHERE kind = 'revoke') AS revoked,
           array_agg(job_id) FILTER (WHERE kind = 'taken') AS taken_events,
           array_agg(job_id) FILTER (WHERE kind = 'occurrence') AS occurrences,
           array_agg(name) FILTER (WHERE kind = 'occurrence') AS recurrences,
           bool_or(kind IN ('child', 'orphans')) AS has_children
    INTO by_kind FROM unnest(entries);

    IF by_kind.has_children THEN
        INSERT INTO bikesched_inbox (kind, job_id, name, put_off)
        SELECT *, true FROM (
            SELECT DISTINCT kind, job_id, name FROM unnest(entries) WHERE kind IN ('child', 'orphans') OFFSET 0) e
        WHERE NOT CASE kind WHEN 'child' THEN bikesched_admit_children(job_id, name)
                            ELSE bikesched_cancel_children(job_id, name) END;
        blocked := FOUND OR blocked;
    END IF;
    IF by_kind.unique_keys IS NOT NULL THEN
        skipped := bikesched_skip_locked_unique(by_kind.unique_keys);
        PERFORM bikesched_merge_unique(bikesched_without(by_kind.unique_keys, skipped));
        blocked := bikesched_return_to_inbox('unique', skipped) OR blocked;
    END IF;
    IF by_kind.unannounced IS NOT NULL THEN
        PERFORM bikesched_notify_receivers(by_kind.unannounced);
    END IF;
    IF by_kind.successors IS NOT NULL THEN
        blocked := bikesched_return_to_inbox('successor', bikesched_start_successors(by_kind.successors)) OR blocked;
    END IF;
    IF by_kind.taken_events IS NOT NULL THEN
        blocked := bikesched_return_to_inbox('taken', NULL, bikesched_mark_taken(by_kind.taken_events)) OR blocked;
    END IF;
    IF by_kind.revoked IS NOT NULL THEN
        blocked := bikesched_return_to_inbox('revoke', NULL, bikesched_revoke_permits(by_kind.revoked)) OR blocked;
    END IF;
    IF by_kind.groups IS NOT NULL THEN
        SELECT * INTO unfinished, skipped
        FROM bikesched_grant_permits(by_kind.groups, crowded => more AND cardinality(by_kind.groups) >= 100);
        blocked := bikesched_return_to_inbox('group', skipped) OR blocked;
        PERFORM bikesched_add_to_inbox('group', unfinished);
        more := more OR unfinished IS NOT NULL;
    END IF;
    IF by_kind.occurrences IS NOT NULL AND NOT bikesched_end_occurrences(by_kind.recurrences, by_kind.occurrences) THEN
        blocked := true;
    END IF;

    IF num_nonnulls(by_kind.jobs, by_kind.topics, by_kind.addresses) > 0 THEN
        IF by_kind.topics IS NOT NULL THEN
            topics := ARRAY(SELECT substr(by_kind.topics, generate_series(1, length(by_kind.topics), 16), 16));
        END IF;
        -- A job that is not waiting now will come through the inbox itself when it next suspends.
        candidates := ARRAY(
            SELECT unnest(by_kind.jobs)
            UNION SELECT w.job_id FROM bikesched_waits w WHERE w.topic = ANY (topics || by_kind.addresses));
        locked := ARRAY(
            SELECT j.id FROM bikesched_jobs j WHERE j.id = ANY (candidates[:batch]) AND j.awaiting IS NOT NULL
            FOR NO KEY UPDATE SKIP LOCKED);
        blocked := bikesched_wake(locked) OR blocked;
        IF cardinality(locked) < cardinality(candidates) THEN
            INSERT INTO bikesched_inbox (kind, job_id, put_off)
            SELECT 'job', id, cardinality(candidates) <= batch
            FROM (SELECT unnest(candidates) EXCEPT SELECT unnest(locked)) AS left_over (id)
            WHERE (SELECT j.awaiting IS NOT NULL FROM bikesched_jobs j WHERE j.id = left_over.id);
            more := more OR FOUND AND cardinality(candidates) > batch;
            blocked := blocked OR FOUND;
            PERFORM bikesched_notify_running_waiters(
                ARRAY(SELECT w.job_id FROM bikesched_waits w WHERE w.topic = ANY (topics)))
            WHERE topics IS NOT NULL;
        END IF;
    END IF;
    RETURN CASE WHEN more THEN 'more' WHEN blocked THEN 'blocked' WHEN passed_over THEN 'shared'
                WHEN cardinality(topics) >= 32 THEN 'busy' ELSE 'done' END;
END $$;

-- The seconds until the next timer, or NULL if none is due within a minute.
CREATE OR REPLACE FUNCTION bikesched_next_timer() RETURNS double precision LANGUAGE plpgsql :settings AS $$
BEGIN
    RETURN bikesched_seconds(bikesched_now(), (bikesched_first_timer()).due_at);
END $$;

-- Handles a batch of due timers, oldest first from `since`, skipping jobs of the lanes `skipped_lanes`. Returns how
-- many it handled, the time that it reached, the most frequent lane if the batch was full, and the seconds until the
-- next timer. For a fair name that is a group lane, unless the batch is spread over many groups.
CREATE OR REPLACE FUNCTION bikesched_promote_timers(
    batch integer DEFAULT 1000, since timestamptz DEFAULT '-infinity', skipped_lanes text[] DEFAULT '{}',
    OUT promoted integer, OUT reached timestamptz, OUT crowded text, OUT next_in double precision
) LANGUAGE plpgsql :settings AS $$
DECLARE
    moment timestamptz := bikesched_now();
    first record := bikesched_first_timer();
    due record;
BEGIN
    IF since > first.due_at THEN
        first.due_at := since;
        first.job_id := bikesched_lowest_id();
    END IF;
    SELECT count(*) AS count, max(wake_at) AS latest, mode() WITHIN GROUP (ORDER BY target_lane) AS most_frequent,
           array_agg(group_lane) FILTER (WHERE group_lane IS NOT NULL) AS group_lanes,
           array_agg(id) FILTER (WHERE start_by <= moment) AS too_late,
           array_agg(id) FILTER (WHERE awaiting IS NOT NULL) AS waiting,
           array_agg(id) FILTER (WHERE divergence IS NOT NULL) AS held,
           array_agg(id) FILTER (WHERE awaiting IS NULL AND (start_by IS NULL OR start_by > moment)) AS delayed
    INTO due FROM (
        SELECT j.id, j.wake_at, j.start_by, j.awaiting, j.divergence, target_lane, group_lane
        FROM bikesched_jobs j
        CROSS JOIN LATERAL (SELECT bikesched_lane(j.name, j.queue, j.priority, 0, 0)) AS target (target_lane)
        CROSS JOIN LATERAL (
            SELECT CASE WHEN j.name = ANY (ARRAY(SELECT h.name FROM bikesched_fair_handlers() h))
                        THEN bikesched_group_lane(target_lane, j.priority, coalesce(j.group_digest, '')) END
        ) AS fair (group_lane)
        WHERE (j.wake_at, j.id) >= (first.due_at, first.job_id) AND j.wake_at <= moment
          AND target_lane <> ALL (skipped_lanes) AND (group_lane = ANY (skipped_lanes)) IS NOT TRUE
          AND CASE WHEN j.holds_mailbox AND j.start_by <= moment THEN NOT bikesched_holder_is_locked(j.id) ELSE true END
        ORDER BY j.wake_at, j.id LIMIT batch FOR NO KEY UPDATE OF j SKIP LOCKED) timers;
    promoted := due.count;
    reached := CASE WHEN promoted = batch THEN due.latest ELSE moment END;
    IF promoted = batch THEN
        crowded := coalesce((SELECT lane FROM unnest(due.group_lanes) lane GROUP BY lane HAVING count(*) * 50 >= batch
                             ORDER BY count(*) DESC LIMIT 1), due.most_frequent);
    END IF;
    IF promoted > 0 THEN
        PERFORM bikesched_cancel(due.too_late, 'it did not start within its start_within', true),
                bikesched_enqueue(due.delayed);
        IF bikesched_wake(due.waiting) THEN
            PERFORM bikesched_notify('inbox');
        END IF;
        IF due.held IS NOT NULL THEN
            PERFORM bikesched_replay_held(due.held);
        END IF;
    END IF;
    next_in := bikesched_next_timer();
END $$;
