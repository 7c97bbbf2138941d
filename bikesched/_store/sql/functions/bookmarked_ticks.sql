-- Finding due recurrences and their rows while an old snapshot keeps the versions that each tick leaves: see
-- bookmarks.sql.

-- The trigger that tells the bookmarks of every change of a recurrence.
CREATE OR REPLACE FUNCTION bikesched_note_change() RETURNS trigger LANGUAGE plpgsql :settings AS $$
BEGIN
    NEW.changed_in := pg_current_xact_id();
    RETURN NEW;
END $$;

-- Where a recurrence's row is. An index sorts a key's versions by their position in the table, so the scan goes
-- backwards to meet the newest first. With `id = wanted` the planner would ignore that direction.
CREATE OR REPLACE FUNCTION bikesched_recurrence_row(wanted text) RETURNS TABLE (location tid) LANGUAGE sql STABLE AS $$
    SELECT r.ctid FROM bikesched_recurrences r WHERE r.id BETWEEN wanted AND wanted ORDER BY r.id DESC LIMIT 1
$$;

-- When the first of the recurrences that a node may tick is due. The arguments are those of bikesched_tickable.
CREATE OR REPLACE FUNCTION bikesched_first_tick(declared text[], skipped uuid[])
RETURNS timestamptz LANGUAGE plpgsql AS $$
DECLARE
    seen pg_snapshot := pg_current_snapshot();
    saved bikesched_bookmarks := bikesched_bookmark(bikesched_digest(E'\tticks', concat(declared, skipped)));
    reads bigint := bikesched_tick_reads();
    first timestamptz := (
        SELECT r.due_at FROM bikesched_tickable(declared, skipped) r
        WHERE r.due_at >= coalesce(saved.due_at, '-infinity') ORDER BY r.due_at LIMIT 1);
BEGIN
    IF saved.version IS NOT NULL THEN
        SELECT least(first, min(r.due_at)) INTO first FROM bikesched_unseen(saved) u CROSS JOIN LATERAL (
            SELECT r.due_at FROM bikesched_tickable(declared, skipped) r
            WHERE r.changed_in BETWEEN u.low AND u.high ORDER BY r.changed_in OFFSET 0) r;
    END IF;
    IF bikesched_is_wasteful(bikesched_tick_reads() - reads, 1) THEN
        saved.due_at := coalesce(first, 'infinity');
        PERFORM bikesched_save_bookmark(saved, seen);
    END IF;
    RETURN first;
END $$;

CREATE OR REPLACE FUNCTION bikesched_tick_reads() RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    RETURN bikesched_index_reads('bikesched_recurrences_due') + bikesched_index_reads('bikesched_recurrences_changes');
END $$;
