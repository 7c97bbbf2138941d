CREATE INDEX bikesched_recurrences_changes ON bikesched_recurrences (changed_in) WHERE due_at IS NOT NULL;
