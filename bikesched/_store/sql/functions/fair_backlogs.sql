-- Moving the jobs that are already due when a name becomes fair, or stops being so. bikesched_regroup calls these.

-- Moves those of these jobs that are due into their group lanes or back, as their name's handler now says. One that is
-- locked stays where it is, and is claimed from there.
CREATE OR REPLACE FUNCTION bikesched_move_to_own_lanes(ids uuid[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
BEGIN
    PERFORM bikesched_enqueue(ARRAY(
        SELECT j.id FROM bikesched_jobs j WHERE j.id = ANY (ids) AND num_nonnulls(j.lane) = 1
        FOR NO KEY UPDATE SKIP LOCKED));
END $$;

-- Moving a million jobs takes half a minute, and reading them a second or two. So a quick pass comes first, which moves
-- only each group's oldest jobs. This does one batch of it, and returns whether the pass has ended.
CREATE OR REPLACE FUNCTION bikesched_find_groups(task bikesched_regroupings) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    most_read CONSTANT integer := 20000;
    batch record;
BEGIN
    WITH job AS MATERIALIZED (
        SELECT j.id, j.queue, j.created_at, j.run_at, j.gate, j.lane, j.group_digest FROM bikesched_jobs j
        WHERE j.state = 'scheduled' AND j.name = task.name AND (j.queue, j.created_at) > (task.queue, task.created_at)
        ORDER BY j.queue, j.created_at FETCH FIRST (most_read) ROWS WITH TIES
    ), to_move AS (
        SELECT id, row_number() OVER (PARTITION BY group_digest ORDER BY run_at, id) AS rank FROM job
        WHERE group_digest IS NOT NULL AND NOT bikesched_is_group_lane(lane)
    )
    SELECT count(*) AS count, array_agg(DISTINCT group_digest) FILTER (WHERE gate = 'group') AS blocked,
           ARRAY(SELECT id FROM to_move WHERE rank <= (
               SELECT least(greatest(2000 / greatest(count(*), 1), 1), 100) FROM to_move WHERE rank = 1)) AS oldest,
           max(queue) AS queue, (SELECT created_at FROM job ORDER BY queue DESC, created_at DESC LIMIT 1) AS created_at
    INTO batch FROM job;
    PERFORM bikesched_move_to_own_lanes(batch.oldest), bikesched_add_to_inbox('group', batch.blocked);
    IF batch.count < most_read THEN
        UPDATE bikesched_regroupings r SET finding_groups = false, queue = DEFAULT, created_at = DEFAULT
        WHERE r.name = task.name;
        RETURN true;
    END IF;
    UPDATE bikesched_regroupings r SET queue = batch.queue, created_at = batch.created_at WHERE r.name = task.name;
    RETURN false;
END $$;
