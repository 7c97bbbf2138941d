-- Results that a step only refers to: a large event (see event_payloads.sql), or the large results of its children.
-- Copying those would happen under the inbox's lock, so the parent's run reads them from the children instead.

-- Whether a result takes more room than a reference to it.
CREATE OR REPLACE FUNCTION bikesched_is_worth_a_reference(result text) RETURNS boolean
IMMUTABLE RETURN octet_length(result) > 64;

-- The name of the parent's step that keeps the result of a child that has since been deleted or retried.
CREATE OR REPLACE FUNCTION bikesched_kept_result_name(child uuid, run integer) RETURNS text
IMMUTABLE RETURN 'bikesched:kept:' || child::text || ':' || run::text;

-- Called when a child loses its result, so that every replay of its parent still sees the same.
CREATE OR REPLACE FUNCTION bikesched_keep_result(parent uuid, child uuid, run integer, result text)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF bikesched_needs_children(parent) THEN
        INSERT INTO bikesched_steps (job_id, name, kind, state, result, started_at, ended_at, revision, attempts, sequence)
        VALUES (parent, bikesched_kept_result_name(child, run), 'defaults', 'succeeded', result, bikesched_now(),
                bikesched_now(), 1, 0, 0)
        ON CONFLICT DO NOTHING;
    END IF;
END $$;

-- The results that these runs of a parent's children had, in that order, until they fill a batch.
CREATE OR REPLACE FUNCTION bikesched_child_results(parent uuid, ids uuid[], runs integer[])
RETURNS TABLE (result text) LANGUAGE plpgsql STABLE :settings AS $$
DECLARE
    bytes bigint := 0;
BEGIN
    FOR n IN 1 .. cardinality(ids) LOOP
        result := coalesce(
            (SELECT c.result FROM bikesched_jobs c WHERE c.id = ids[n] AND c.run = runs[n]),
            (SELECT s.result FROM bikesched_steps s
             WHERE s.job_id = parent AND s.name = bikesched_kept_result_name(ids[n], runs[n])));
        RETURN NEXT;
        bytes := bytes + coalesce(octet_length(result), 0);
        EXIT WHEN bytes >= bikesched_batch_bytes();
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION bikesched_event_bytes(event uuid) RETURNS bigint LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN (SELECT octet_length(p.payload) FROM bikesched_event_payloads p WHERE p.event_id = event);
END $$;

-- The size of the event or the children's results that a step only refers to. NULL if it has its result itself.
CREATE OR REPLACE FUNCTION bikesched_shared_bytes(state text, result text, event_id uuid, children jsonb) RETURNS bigint
STABLE RETURN coalesce(bikesched_event_bytes(bikesched_shared_event(state, result, event_id)),
                       CASE WHEN state = 'succeeded' THEN (children->'result_bytes')::bigint END);
