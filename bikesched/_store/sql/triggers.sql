-- Replacing a trigger locks its table until the commit, so these are applied last.

CREATE OR REPLACE TRIGGER keep_history AFTER INSERT OR UPDATE OF state ON bikesched_jobs
FOR EACH ROW WHEN (NEW.history IS NOT NULL) EXECUTE FUNCTION bikesched_keep_history();

CREATE OR REPLACE TRIGGER change_lane AFTER UPDATE OF name, queue, priority ON bikesched_jobs
FOR EACH ROW WHEN (NEW.lane IS NOT NULL) EXECUTE FUNCTION bikesched_change_lane();

CREATE OR REPLACE TRIGGER clean_up AFTER DELETE ON bikesched_jobs REFERENCING OLD TABLE AS deleted
FOR EACH STATEMENT EXECUTE FUNCTION bikesched_clean_up();

CREATE OR REPLACE TRIGGER note_change BEFORE INSERT OR UPDATE ON bikesched_recurrences
FOR EACH ROW EXECUTE FUNCTION bikesched_note_change();
