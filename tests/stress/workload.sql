CREATE TABLE accounts AS SELECT id, 0::bigint AS balance FROM generate_series(0, 99) id;
ALTER TABLE accounts ADD PRIMARY KEY (id);
CREATE TABLE reversals (key text PRIMARY KEY);

-- A second outcome for a job would leave no trace of the first, so the checker is told of it here.
CREATE TABLE rewritten (id uuid);
CREATE FUNCTION note_rewrite() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    INSERT INTO rewritten VALUES (OLD.id);
    RETURN NULL;
END $$;
CREATE TRIGGER note_rewrite AFTER UPDATE ON bikesched_jobs FOR EACH ROW
WHEN (OLD.ended_at IS NOT NULL AND (OLD.state, OLD.ended_at) IS DISTINCT FROM (NEW.state, NEW.ended_at))
EXECUTE FUNCTION note_rewrite();

-- What retention deletes is still checked.
CREATE TABLE deleted_jobs AS SELECT id, name, state, run, result, started_at, parent_id, error FROM bikesched_jobs LIMIT 0;
CREATE TABLE deleted_steps AS SELECT job_id, name, state, result FROM bikesched_steps LIMIT 0;
CREATE FUNCTION keep_deleted() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    IF TG_TABLE_NAME = 'bikesched_jobs' THEN
        INSERT INTO deleted_jobs SELECT id, name, state, run, result, started_at, parent_id, error FROM deleted;
    ELSE
        INSERT INTO deleted_steps SELECT job_id, name, state, result FROM deleted;
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER keep_deleted AFTER DELETE ON bikesched_jobs REFERENCING OLD TABLE AS deleted
FOR EACH STATEMENT EXECUTE FUNCTION keep_deleted();
CREATE TRIGGER keep_deleted AFTER DELETE ON bikesched_steps REFERENCING OLD TABLE AS deleted
FOR EACH STATEMENT EXECUTE FUNCTION keep_deleted();

CREATE VIEW all_jobs AS
SELECT id, name, state, run, result, started_at, parent_id, error FROM bikesched_jobs UNION ALL TABLE deleted_jobs;
CREATE VIEW all_steps AS SELECT job_id, name, state, result FROM bikesched_steps UNION ALL TABLE deleted_steps;
