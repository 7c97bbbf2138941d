CREATE INDEX bikesched_jobs_child_changes ON bikesched_jobs
    (parent_id, parent_step, bikesched_standing(state, gate, detached), changed_in, position)
    WHERE parent_id IS NOT NULL;
