-- A large event is stored once for all the steps that take it: see the table bikesched_event_payloads.

-- The event whose stored payload is this step's result. NULL if the step has the result itself.
CREATE OR REPLACE FUNCTION bikesched_shared_event(state text, result text, event_id uuid) RETURNS uuid
IMMUTABLE RETURN CASE WHEN state = 'succeeded' AND result IS NULL THEN event_id END;

CREATE OR REPLACE FUNCTION bikesched_event_payload(event uuid) RETURNS text LANGUAGE plpgsql STRICT :settings AS $$
BEGIN
    RETURN (SELECT p.payload FROM bikesched_event_payloads p WHERE p.event_id = event);
END $$;

CREATE OR REPLACE FUNCTION bikesched_is_event_held(event uuid) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT EXISTS (SELECT FROM bikesched_steps s WHERE s.event_id = event)
$$;

-- Deletes a batch of the payloads that neither an event nor a step has any more. Returns whether there may be more.
CREATE OR REPLACE FUNCTION bikesched_expire_event_payloads() RETURNS boolean LANGUAGE plpgsql :settings AS $$
DECLARE
    unused record;
    left_out uuid[];
BEGIN
    SELECT array_agg(event_id) AS ids, array_agg(size) AS sizes INTO unused FROM (
        SELECT p.event_id, octet_length(p.payload)::bigint AS size FROM bikesched_event_payloads p
        WHERE (SELECT true FROM bikesched_events e WHERE e.id = p.event_id) IS NULL
          AND NOT bikesched_is_event_held(p.event_id)
        LIMIT 1000 FOR UPDATE SKIP LOCKED) p;
    IF unused.ids IS NULL THEN
        RETURN false;
    END IF;
    -- A step may be taking an event that it saw just before its deletion. Wait for it, and look again.
    PERFORM bikesched_lock('event payloads');
    left_out := bikesched_overflow(unused.ids, unused.sizes);
    DELETE FROM bikesched_event_payloads p WHERE p.event_id = ANY (bikesched_without(unused.ids, left_out))
      AND NOT bikesched_is_event_held(p.event_id);
    RETURN left_out <> '{}';
END $$;
