-- What becomes of a job when a run is over. Except for bikesched_finish, callers hold the jobs' locks.

-- Enqueues jobs: into their lane if they are due and need no permit, otherwise on a timer or blocked on the permit.
-- `granted` names the kind of permit that they have just been given: 'map', 'unique', 'group' or 'rate'.
CREATE OR REPLACE FUNCTION bikesched_enqueue(ids uuid[], due timestamptz[] DEFAULT NULL, granted text DEFAULT NULL)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := bikesched_now();
    notified_lanes integer;
BEGIN
    IF coalesce(cardinality(ids), 0) = 0 THEN
        RETURN;
    END IF;
    WITH queued AS (
        UPDATE bikesched_jobs j
        SET state = 'scheduled', node_id = NULL, awaiting = NULL, changed_in = pg_current_xact_id(),
            mark = coalesce(j.mark, j.awaiting),  -- version 1 suspended jobs without a mark
            new_attempt = CASE WHEN j.ending IS NULL THEN j.new_attempt END,  -- no rate holds back unwinding
            (run_at, gate, lane, wake_at) = (
            SELECT at, next_gate,
                   CASE WHEN next_gate IS NULL AND at <= moment
                        THEN bikesched_lane_for(next_lane, j.priority, j.group_digest, fair) END,
                   least(CASE WHEN at > moment AND NOT stays_due THEN at END, j.start_by)
            -- A job that was due and waited for its group stays due, even if the clock has stepped back.
            FROM (SELECT least(coalesce(given.at, j.run_at, moment), CASE WHEN granted IN ('group', 'rate') THEN moment END),
                         coalesce(j.gate = 'group' AND given.at IS NULL AND j.wake_at IS DISTINCT FROM j.run_at, false),
                         CASE WHEN j.gate = 'rate' AND j.ending IS NOT NULL THEN NULL
                              WHEN j.gate IS DISTINCT FROM granted THEN j.gate
                              WHEN granted IN ('map', 'unique') AND j.group_digest IS NOT NULL THEN 'group'
                              WHEN granted IS NULL AND j.new_attempt AND j.group_digest IS NOT NULL AND j.ending IS NULL
                                   AND coalesce(given.at, j.run_at, moment) <= moment
                              THEN (SELECT 'rate' FROM bikesched_handlers h
                                    WHERE h.name = j.name AND h.group_rate_count IS NOT NULL) END,
                         bikesched_next_lane(j.name, j.queue, j.priority, j.begun, j.crashes,
                                             j.new_attempt AND j.ending IS NULL),
                         j.group_digest IS NOT NULL
                         AND j.name = ANY (ARRAY(SELECT h.name FROM bikesched_fair_handlers() h))
                  OFFSET 0  -- so that each is computed once
            ) AS next (at, stays_due, next_gate, next_lane, fair))
        FROM unnest(ids, due) AS given (id, at)
        WHERE j.id = ANY (ARRAY[given.id])
        RETURNING j.id, j.lane, j.priority, j.run_at, j.wake_at, j.gate, j.group_digest
    )
    SELECT count(notified) INTO notified_lanes FROM (
        SELECT bikesched_notify_enqueued(lane, max(priority), min(run_at), min(wake_at),
                                         array_agg(group_digest) FILTER (WHERE gate IN ('group', 'rate')),
                                         min(id::text COLLATE "C")::uuid, moment) AS notified
        FROM queued GROUP BY lane
    ) lanes;
END $$;

-- Ends jobs. Every job ends through this function, so that whatever waits for it is always woken. With `node`, it ends
-- only those that are still in that run on that node and have been neither cancelled nor locked by another
-- transaction. Returns the ids that it ended.
CREATE OR REPLACE FUNCTION bikesched_end(
    ids uuid[], final_state text, results text[] DEFAULT NULL, node uuid DEFAULT NULL, runs integer[] DEFAULT NULL
) RETURNS uuid[] LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := bikesched_now();
    ended uuid[];
    with_dependents bikesched_ties[];
    holders uuid[];
BEGIN
    IF coalesce(cardinality(ids), 0) = 0 THEN
        RETURN '{}';
    END IF;
    WITH changed AS (
        UPDATE bikesched_jobs j
        SET state = final_state, ended_at = moment, result = given.result,
            error = CASE WHEN final_state <> 'succeeded' THEN j.error END,
            node_id = NULL, lane = NULL, wake_at = NULL, gate = NULL, awaiting = NULL
        FROM (SELECT unnest(ids) AS id, unnest(results) AS result, unnest(runs) AS run) given
        WHERE j.id = ANY (ARRAY[given.id])
          AND (node IS NULL OR j.node_id = node AND j.run = given.run AND j.ending IS NULL AND (
              -- The two are equal if no transaction has locked the row since the claim, which saves locking it first.
              j.xmax = j.xmin
              OR (SELECT true FROM bikesched_jobs own WHERE own.id = j.id FOR NO KEY UPDATE SKIP LOCKED))
              AND CASE WHEN j.holds_mailbox THEN NOT bikesched_holder_is_locked(j.id) ELSE true END)
        RETURNING j.id, j.holds_mailbox, CASE
            WHEN num_nonnulls(j.watched, j.parent_id, j.group_digest, j.unique_digest, j.recurrence_id) > 0
            THEN (j.id, j.watched, j.parent_id, j.parent_step,
                  CASE WHEN j.group_digest IS NULL OR node IS NOT NULL AND j.name = ANY (
                      (SELECT bikesched_names_without_permits())::text[]) THEN NULL ELSE j.group_digest END,
                  j.unique_digest, j.recurrence_id)::bikesched_ties END AS dependents
    )
    SELECT coalesce(array_agg(id), '{}'), array_agg(dependents) FILTER (WHERE (dependents).id IS NOT NULL),
           array_agg(id) FILTER (WHERE holds_mailbox)
    INTO ended, with_dependents, holders FROM changed;
    IF holders IS NOT NULL THEN
        PERFORM bikesched_release_mailboxes(holders, final_state = 'succeeded');
    END IF;
    IF with_dependents IS NOT NULL THEN
        PERFORM bikesched_wake_dependents(with_dependents);
    END IF;
    RETURN ended;
END $$;

-- Wakes whatever waited for these jobs, which have just ended or been deleted.
CREATE OR REPLACE FUNCTION bikesched_wake_dependents(jobs bikesched_ties[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH j AS (SELECT * FROM unnest(jobs))
    INSERT INTO bikesched_inbox (kind, digest, job_id, name)
    SELECT 'child', NULL, parent_id, parent_step FROM j WHERE parent_step IS NOT NULL
    UNION SELECT 'group', group_digest, NULL, NULL FROM j WHERE group_digest IS NOT NULL
    UNION SELECT 'unique', unique_digest, NULL, NULL FROM j WHERE unique_digest IS NOT NULL
    UNION SELECT 'occurrence', NULL, id, recurrence_id FROM j WHERE recurrence_id IS NOT NULL;
    IF FOUND THEN
        PERFORM bikesched_notify('inbox');
    END IF;
    -- A notification holds 8,000 bytes.
    PERFORM bikesched_notify_watchers(concat_ws(E'\n', 'ended', string_agg(id::text, E'\n')))
    FROM (SELECT j.id, row_number() OVER () / 200 AS page FROM unnest(jobs) j WHERE j.watched) watched GROUP BY page;
END $$;

-- Takes jobs whose `ending` is set and that are not running. Those with nothing to undo end at once. The rest are
-- enqueued for a run that unwinds them: it waits for the children, compensates, and calls the failure handler.
CREATE OR REPLACE FUNCTION bikesched_abort(ids uuid[], with_failure_handler uuid[] DEFAULT NULL)
RETURNS void LANGUAGE plpgsql :settings AS $$
DECLARE
    batch record;
BEGIN
    IF coalesce(cardinality(ids), 0) = 0 THEN
        RETURN;
    END IF;
    SELECT array_agg(id) FILTER (WHERE has_children) AS parents,
           array_agg(id) FILTER (WHERE has_children OR has_work) AS unwinding,
           -- Keep the due time, or a map would learn of a child's failure only after all other children had run.
           array_agg(least(run_at, bikesched_now())) FILTER (WHERE has_children OR has_work) AS due,
           array_agg(id) FILTER (WHERE NOT (has_children OR has_work) AND ending = 'failed') AS failed,
           array_agg(id) FILTER (WHERE NOT (has_children OR has_work) AND ending = 'cancelled') AS cancelled
    INTO batch
    FROM (
        SELECT j.id, j.ending, j.run_at,
               j.run > 0 AND bikesched_has_children(j.id, NULL, '{live,held}') AS has_children,
               j.ending = 'failed' AND coalesce(j.id = ANY (with_failure_handler), false)
               OR j.run > 0 AND j.compensate AND bikesched_has_undoing(j.id) AS has_work
        FROM bikesched_jobs j WHERE j.id = ANY (ids) OFFSET 0
    ) classified;
    PERFORM bikesched_add_to_inbox('orphans', NULL, batch.parents);
    PERFORM bikesched_enqueue(batch.unwinding, batch.due);
    PERFORM bikesched_end(batch.failed, 'failed'), bikesched_end(batch.cancelled, 'cancelled');
END $$;

-- Tells the nodes that these names' concurrency limits have free capacity again.
CREATE OR REPLACE FUNCTION bikesched_notify_capacity(names text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM bikesched_notify(E'room\n' || h.name) FROM bikesched_handlers h
    WHERE h.name = ANY (names) AND h.concurrency IS NOT NULL;
END $$;

-- Records how a node's runs ended. `others` holds the outcomes other than success, as a JSON array with the columns
-- listed below. Returns the jobs whose outcome was ignored: `lost` to another run, or `overruled` by a cancel.
-- It also returns those that it `skipped` because they are locked, whose outcomes the node sends again. The lock timeout
-- is for a lock that is taken between bikesched_end's look at a row and its update.
CREATE OR REPLACE FUNCTION bikesched_finish(
    node uuid, names text[], succeeded uuid[], runs integer[], results text[], others text,
    OUT lost uuid[], OUT overruled uuid[], OUT skipped uuid[]
) LANGUAGE plpgsql :settings SET lock_timeout = '250ms' AS $$
DECLARE
    ended uuid[];
    outcomes jsonb := others;
    batch record;
BEGIN
    runs := bikesched_unfolded(runs, cardinality(succeeded));
    ended := bikesched_end(succeeded, 'succeeded', bikesched_unfolded(results, cardinality(succeeded)), node, runs);
    IF cardinality(ended) < cardinality(succeeded) THEN
        skipped := ARRAY(
            SELECT j.id FROM unnest(succeeded, runs) AS given (id, run), bikesched_jobs j
            WHERE j.id = ANY (ARRAY[given.id]) AND j.node_id = node AND j.run = given.run AND j.ending IS NULL);
        outcomes := coalesce(outcomes, '[]') || (
            SELECT coalesce(jsonb_agg(jsonb_build_object('id', id, 'run', run, 'kind', 'succeeded')), '[]')
            FROM unnest(succeeded, runs) AS given (id, run)
            WHERE id <> ALL (ended || skipped) AND (  -- unless this is a resent report of a stored success
                SELECT j.run = given.run AND j.result IS NOT NULL FROM bikesched_jobs j
                WHERE j.id = given.id) IS NOT TRUE);
    END IF;
    IF outcomes IS NOT NULL THEN
        skipped := skipped || bikesched_skip_locked_jobs(
            ARRAY(SELECT (outcome->>'id')::uuid FROM jsonb_array_elements(outcomes) outcome));
        IF outcomes @? '$[*] ? (@.kind != "suspended" && @.kind != "retrying")' THEN
            skipped := skipped || bikesched_skip_locked_holders(ARRAY(
                SELECT (o->>'id')::uuid FROM jsonb_array_elements(outcomes) o
                WHERE o->>'kind' NOT IN ('suspended', 'retrying') AND (o->>'id')::uuid <> ALL (skipped)));
        END IF;
        IF outcomes @> '[{"kind": "restarted"}]' THEN
            skipped := skipped || bikesched_skip_locked_restarts(ARRAY(
                SELECT (o->>'id')::uuid FROM jsonb_array_elements(outcomes) o WHERE o->>'kind' = 'restarted'));
        END IF;
        WITH given AS (
            SELECT * FROM jsonb_to_recordset(outcomes) AS o (
                id uuid, run integer, kind text, unwinding boolean, error jsonb, delay double precision, at timestamptz,
                awaiting text[], reason text, has_failure_handler boolean, final_state text, unstarted boolean,
                ended_by text[], after_failure text[], cut_short boolean,
                mark text[], mark_sequence integer, mark_detail text, in_past boolean, divergence text,
                payload text, interrupted boolean, at_risk text)
            CROSS JOIN LATERAL (
                SELECT count(*) > 0 AS waits, min(s.wake_at) AS wake_at,
                       bool_or(s.state <> 'waiting' OR s.topics IS NOT NULL OR s.children IS NOT NULL
                               OR bikesched_waits_for_limit(s.state, s.kind, s.wake_at)) AS needs_match
                FROM bikesched_steps s WHERE o.kind = 'suspended' AND s.job_id = o.id AND s.name = ANY (o.awaiting)
            ) awaited
            WHERE o.id <> ALL (skipped)
        ), owned AS (
            UPDATE bikesched_jobs j
            SET attempt = j.attempt + (o.kind = 'retrying' AND j.ending IS NULL)::integer,
                crashes = CASE WHEN o.kind = 'released' THEN j.crashes ELSE 0 END,
                error = coalesce(o.error, j.error), awaiting = o.awaiting,
                ended_by = coalesce(o.ended_by, j.ended_by), cut_short = coalesce(o.cut_short, j.cut_short),
                after_failure = coalesce(o.after_failure, j.after_failure),
                mark = coalesce(o.mark, j.mark), mark_sequence = coalesce(o.mark_sequence, j.mark_sequence),
                mark_detail = CASE WHEN o.kind = 'released' AND o.unstarted IS NOT TRUE
                    THEN bikesched_with_code(coalesce(o.mark_detail, j.mark_detail), j.name, node)
                    ELSE coalesce(o.mark_detail, j.mark_detail) END,
                interrupted = coalesce(o.interrupted, j.interrupted),
                at_risk = nullif(coalesce(o.at_risk, CASE WHEN j.changes_accepted IS NOT TRUE THEN j.at_risk END), '{}'),
                divergence = CASE WHEN o.kind = 'released' THEN j.divergence ELSE o.divergence END,
                changes_accepted = CASE WHEN o.mark IS NULL OR o.in_past THEN j.changes_accepted END,
                begun = j.begun + (o.unstarted IS NOT TRUE)::integer,
                new_attempt = bikesched_attempt_follows(j.id, o.kind, j.begun = 0 OR j.new_attempt, o.unstarted),
                start_by = CASE WHEN o.unstarted THEN j.start_by END,
                cancel_reason = CASE WHEN j.ending IS NULL THEN o.reason ELSE j.cancel_reason END,
                ending = coalesce(j.ending, CASE WHEN o.kind IN ('failed', 'cancelled') THEN o.kind END),
                -- A job that is suspended is released here, which saves writing its row twice.
                (state, node_id, run_at, wake_at, changed_in) = (
                    SELECT 'waiting', NULL::uuid, o.wake_at, o.wake_at, pg_current_xact_id()
                    WHERE o.waits AND (j.ending IS NULL OR o.unwinding)
                    UNION ALL SELECT j.state, j.node_id, j.run_at, j.wake_at, j.changed_in LIMIT 1)
            FROM given o WHERE j.id = ANY (ARRAY[o.id]) AND j.node_id = node AND j.run = o.run
            RETURNING o.*, j.ending, CASE
                WHEN j.ending IS NOT NULL AND o.unwinding IS NOT TRUE THEN 'abort'
                WHEN o.kind = 'unwound' THEN o.final_state
                WHEN o.kind = 'suspended' THEN 'suspend'
                WHEN o.kind = 'held' THEN 'hold'
                WHEN o.kind = 'restarted' THEN 'restart'
                ELSE 'enqueue' END AS next_action
        )
        SELECT array_agg(id) FILTER (WHERE next_action = 'enqueue') AS queued,
               array_agg(coalesce(at, bikesched_after(bikesched_now(), delay)))
                   FILTER (WHERE next_action = 'enqueue') AS due,
               min(wake_at) FILTER (WHERE next_action = 'suspend') AS earliest_timer,
               array_agg(id) FILTER (WHERE next_action = 'suspend' AND needs_match) AS to_match,
               array_agg(id) FILTER (WHERE next_action = 'hold') AS held,
               array_agg(id) FILTER (WHERE next_action = 'restart') AS restarted,
               array_agg(payload) FILTER (WHERE next_action = 'restart') AS payloads,
               array_agg(id) FILTER (WHERE next_action = 'abort') AS aborted,
               array_agg(id) FILTER (WHERE has_failure_handler) AS with_failure_handler,
               array_agg(id) FILTER (WHERE next_action = 'abort' AND kind <> ending) AS overruled,
               array_agg(id) FILTER (WHERE next_action = 'failed') AS failed,
               array_agg(id) FILTER (WHERE next_action = 'cancelled') AS cancelled,
               array_agg(id) FILTER (WHERE next_action = 'compensation_failed') AS compensation_failed,
               ARRAY(SELECT id FROM given EXCEPT SELECT id FROM owned) AS lost
        INTO batch FROM owned;

        lost := batch.lost;
        overruled := batch.overruled;
        PERFORM bikesched_enqueue(batch.queued, batch.due),
                bikesched_abort(batch.aborted, batch.with_failure_handler),
                bikesched_end(batch.failed, 'failed'), bikesched_end(batch.cancelled, 'cancelled'),
                bikesched_end(batch.compensation_failed, 'compensation_failed');
        PERFORM bikesched_finish_rewinds(batch.failed || batch.cancelled);
        IF batch.restarted IS NOT NULL THEN
            PERFORM bikesched_restart(batch.restarted, batch.payloads);
        END IF;
        IF batch.held IS NOT NULL THEN
            PERFORM bikesched_hold(batch.held);
        END IF;
        PERFORM bikesched_notify_timer('timer', batch.earliest_timer), bikesched_add_to_inbox('job', NULL, batch.to_match);
    END IF;
    IF names IS NOT NULL THEN
        PERFORM bikesched_notify_capacity(names);
    END IF;
END $$;

-- A plain UPDATE that moves a job to another queue or priority moves it to that lane.
CREATE OR REPLACE FUNCTION bikesched_change_lane() RETURNS trigger LANGUAGE plpgsql :settings AS $$
BEGIN
    PERFORM bikesched_enqueue(ARRAY[NEW.id]);
    RETURN NULL;
END $$;
