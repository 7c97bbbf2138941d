-- What a node's crash means for the jobs that it was running.
--
-- Mostly nobody knows which job, if any, was the cause. After two crashes a job is a suspect. Each crash halves its
-- `cohort`, the number of suspects that may share a node with it, which separates the guilty from the rest. Only a job
-- with a cohort of one collects `blame`, in proportion to the evidence. A recorded step clears the blame, since the job
-- is getting somewhere, but not the suspicion, since it may still be the cause.

-- The node is stalled for good. `job` has blocked its event loop, at the line of code in `location`.
CREATE OR REPLACE FUNCTION bikesched_report_stall(node uuid, job uuid, location text)
RETURNS void LANGUAGE plpgsql :settings AS $$
BEGIN
    UPDATE bikesched_nodes n SET stalled_by = job, stalled_at = location
    WHERE n.id = (SELECT id FROM bikesched_nodes WHERE id = node FOR UPDATE SKIP LOCKED);
END $$;

-- Takes these runs from their nodes, which have crashed, and returns how many. It skips jobs that are locked.
CREATE OR REPLACE FUNCTION bikesched_take_back(ids uuid[], runs integer[])
RETURNS integer LANGUAGE plpgsql :settings AS $$
DECLARE
    -- A job fails at this much blame: after 3 stalls, 6 crashes alone on a node, or 12 beside other jobs.
    guilty CONSTANT integer := 12;
    batch record;
BEGIN
    WITH orphan AS (
        SELECT job.* FROM unnest(ids, runs) AS seen (id, run) CROSS JOIN LATERAL (
            SELECT j.id, j.node_id, j.crashes, j.ending,
                   -- A run that ends in the ordinary way resets only `crashes`, which outdates the other two.
                   CASE WHEN j.crashes >= 2 THEN coalesce(j.cohort, 1) END AS cohort,
                   CASE WHEN j.crashes >= 2 THEN coalesce(j.blame, 0) ELSE 0 END AS blame
            FROM bikesched_jobs j
            WHERE j.id = seen.id AND j.run = seen.run AND j.node_id IS NOT NULL
              AND CASE WHEN j.holds_mailbox THEN NOT bikesched_holder_is_locked(j.id) ELSE true END
            FOR NO KEY UPDATE SKIP LOCKED) job
    ), judged AS (
        SELECT o.id, o.ending AS ending_before, CASE WHEN o.id = n.stalled_by THEN n.stalled_at END AS stalled_at,
               CASE WHEN o.id = n.stalled_by THEN greatest(o.crashes + 1, 2)
                    WHEN o.id <> n.stalled_by THEN o.crashes
                    ELSE o.crashes + 1 END AS crashes,
               CASE WHEN o.id = n.stalled_by THEN 1
                    WHEN o.id <> n.stalled_by THEN o.cohort
                    ELSE greatest(least(o.cohort, count(*) FILTER (WHERE o.crashes > 0) OVER node) / 2, 1)
               END AS cohort,
               o.blame + CASE WHEN o.id = n.stalled_by THEN 4
                              WHEN o.id <> n.stalled_by OR o.cohort IS DISTINCT FROM 1 THEN 0
                              WHEN count(*) OVER node = 1 THEN 2
                              ELSE 1 END AS blame
        FROM orphan o LEFT JOIN bikesched_nodes n ON n.id = o.node_id
        WINDOW node AS (PARTITION BY o.node_id)
    ), counted AS (
        UPDATE bikesched_jobs j
        SET crashes = o.crashes, cohort = o.cohort, begun = j.begun + 1, start_by = NULL, cut_short = true,
            interrupted = true, new_attempt = true, at_risk = bikesched_risk_after_crash(j.id, j.name, j.node_id, j.at_risk),
            mark_detail = bikesched_with_code(j.mark_detail, j.name, j.node_id),
            blame = CASE WHEN o.blame < guilty THEN o.blame END,  -- the run that unwinds it is judged afresh
            ending = coalesce(j.ending, CASE WHEN o.blame >= guilty THEN 'failed' END),
            error = CASE WHEN o.blame < guilty THEN j.error ELSE jsonb_build_object(
                'type', 'ProcessCrashed', 'message', coalesce(
                    'the job keeps stalling its process: it blocked the event loop for stall_timeout, at '
                        || o.stalled_at,
                    'the job keeps killing its process, or freezing it by holding the GIL for node_timeout: '
                        || o.crashes || ' nodes were lost while they ran it')) END
        FROM judged o WHERE j.id = ANY (ARRAY[o.id])
        RETURNING j.id, j.name, j.ending, o.blame >= guilty AND o.ending_before IS NOT NULL AS cannot_unwind, j.holds_mailbox,
                  j.compensate AND bikesched_has_undoing(j.id) AS undoable
    )
    SELECT count(*) AS count, array_agg(DISTINCT name) AS names, array_agg(id) FILTER (WHERE holds_mailbox) AS holders,
           array_agg(id) FILTER (WHERE ending IS NULL) AS queued,
           array_agg(id) FILTER (WHERE ending IS NOT NULL AND NOT cannot_unwind) AS aborted,
           array_agg(id) FILTER (WHERE cannot_unwind AND undoable) AS compensation_failed,
           array_agg(id) FILTER (WHERE cannot_unwind AND NOT undoable) AS failed
    INTO batch FROM counted;
    PERFORM bikesched_doubt_takes(batch.holders);
    -- Only a node knows whether a job has a failure handler, so assume that each aborted job has one.
    PERFORM bikesched_enqueue(batch.queued), bikesched_abort(batch.aborted, batch.aborted),
            bikesched_end(batch.compensation_failed, 'compensation_failed'), bikesched_end(batch.failed, 'failed'),
            bikesched_notify_capacity(batch.names), bikesched_notify_lines(ids);
    RETURN batch.count;
END $$;

-- The node's process was frozen until its lease lapsed. That counts as a crash, also if no other node has noticed.
CREATE OR REPLACE FUNCTION bikesched_forfeit_jobs(node uuid) RETURNS void LANGUAGE plpgsql :settings AS $$
BEGIN
    PERFORM bikesched_take_back(array_agg(j.id), array_agg(j.run))
    FROM bikesched_jobs j WHERE j.state = 'running' AND j.node_id = node;
END $$;
