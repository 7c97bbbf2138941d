-- The public SQL functions, for triggers and other languages. They check what `schedule` and `publish` check, and join
-- the caller's transaction. _store/scripts.py fills in the limits from the Python constants. The payload limit is the
-- default of `max_payload`, which is a setting of each producer and is not stored in the database.

-- Each check is an IF or a CASE, which costs a fraction of a query. A NULL passes it: that argument was left out.

CREATE OR REPLACE FUNCTION bikesched_api_text(argument text, value text, max_length integer) RETURNS text
LANGUAGE plpgsql STRICT AS $$
DECLARE
    characters integer := length(convert_to(value, 'UTF8'), 'UTF8');  -- length(value) counts bytes in SQL_ASCII
BEGIN
    IF characters NOT BETWEEN 1 AND max_length THEN
        RAISE invalid_parameter_value
        USING MESSAGE = format('%s must have 1 to %s characters, not %s', argument, max_length, characters);
    END IF;
    RETURN value;
END $$;

CREATE OR REPLACE FUNCTION bikesched_api_name(argument text, value text)
RETURNS text LANGUAGE plpgsql STRICT AS $$
BEGIN
    IF value COLLATE "C" ~ E'[\\x01-\\x1f]' THEN
        RAISE invalid_parameter_value USING MESSAGE = argument || ' must not contain a control character';
    END IF;
    RETURN bikesched_api_text(argument, value, :max_name);
END $$;

CREATE OR REPLACE FUNCTION bikesched_api_seconds(argument text, value interval, positive boolean)
RETURNS double precision
LANGUAGE plpgsql STRICT AS $$
DECLARE
    seconds double precision := date_part('epoch', value);
BEGIN
    IF seconds NOT BETWEEN 0 AND :max_seconds OR positive AND seconds = 0 THEN
        RAISE invalid_parameter_value USING MESSAGE = format('%s must be %s and at most 1,000 years, not %s',
            argument, CASE WHEN positive THEN 'more than zero' ELSE 'zero or more' END, value);
    END IF;
    RETURN seconds;
END $$;

-- Text is taken to be JSON already. Any other value, a whole row too, is converted.
CREATE OR REPLACE FUNCTION bikesched_api_json(argument text, value anyelement, max_bytes integer) RETURNS text
LANGUAGE plpgsql STRICT AS $$
DECLARE
    is_text boolean := pg_typeof(value) IN ('text'::regtype, 'varchar'::regtype, 'bpchar'::regtype);
    encoded text := CASE WHEN is_text THEN value::text ELSE to_json(value)::text END;
BEGIN
    IF octet_length(encoded) > max_bytes THEN
        RAISE invalid_parameter_value
        USING MESSAGE = format('%s has %s bytes, and the limit is %s', argument, octet_length(encoded), max_bytes);
    END IF;
    RETURN CASE WHEN is_text THEN encoded::json::text ELSE encoded END;
END $$;

-- A UUIDv7: 48 bits of milliseconds, the version, 12 bits within the millisecond, then a UUIDv4's second half.
CREATE OR REPLACE FUNCTION bikesched_api_id() RETURNS uuid LANGUAGE plpgsql AS $$
DECLARE
    micros bigint := extract(epoch FROM clock_timestamp()) * 1000000;
BEGIN
    RETURN encode(int8send(((micros / 1000) << 16) | (7 << 12) | (micros % 1000 * 4096 / 1000))
                  || substr(uuid_send(gen_random_uuid()), 9), 'hex')::uuid;
END $$;

-- Returns the job's id, or that of the job which already holds its idempotency_key or unique_key.
-- `anycompatible` takes json, jsonb and text alike, and reads a bare literal as text.
CREATE OR REPLACE FUNCTION bikesched_schedule(
    name text, payload anycompatible DEFAULT NULL::text, delay interval DEFAULT NULL, at timestamptz DEFAULT NULL,
    priority integer DEFAULT NULL, queue text DEFAULT NULL, attempts integer DEFAULT NULL,
    run_timeout interval DEFAULT NULL, idempotency_key text DEFAULT NULL, reference text DEFAULT NULL,
    group_key text DEFAULT NULL, unique_key text DEFAULT NULL, debounce interval DEFAULT NULL,
    start_within interval DEFAULT NULL, metadata jsonb DEFAULT NULL, debounce_limit interval DEFAULT NULL
) RETURNS uuid LANGUAGE plpgsql :settings AS $$
DECLARE
    id uuid := bikesched_api_id();
    existing_ids uuid[];
    mistake text := CASE
        WHEN name IS NULL THEN 'name must not be NULL'
        WHEN num_nonnulls(delay, at, debounce) > 1 THEN 'only one of delay, at and debounce can be given'
        WHEN debounce IS NOT NULL AND unique_key IS NULL THEN 'debounce needs a unique_key'
        WHEN debounce_limit IS NOT NULL AND debounce IS NULL THEN 'debounce_limit needs a debounce'
        WHEN at < '0001-01-02Z' OR at >= '9999-12-31Z' THEN 'at is out of range'
        WHEN priority < -:max_int THEN 'priority must be from -2,147,483,647 to 2,147,483,647'
        WHEN attempts < 1 THEN 'attempts must be 1 or more'
        WHEN jsonb_typeof(metadata) <> 'object' THEN 'metadata must be a JSON object'
        -- Python could not parse such metadata, so every listing that includes the job would fail.
        WHEN metadata @? 'strict $.**{:too_deep}' THEN 'metadata is nested more than :max_depth levels deep'
        WHEN metadata @? 'strict $.** ? (@.abs() >= 1e4000)' THEN 'metadata has a number of more than 4,000 digits' END;
BEGIN
    IF mistake IS NOT NULL THEN
        RAISE invalid_parameter_value USING MESSAGE = mistake;
    END IF;
    existing_ids := bikesched_insert_jobs(
        shared => false, resent => false, keep_history => NULL, ids => ARRAY[id],
        payloads => ARRAY[coalesce(bikesched_api_json('payload', payload, :max_payload), 'null')],
        names => ARRAY[bikesched_api_name('name', name)],
        queues => ARRAY[bikesched_api_name('queue', queue)],
        priorities => ARRAY[priority],
        attempts => ARRAY[attempts],
        run_timeouts => ARRAY[bikesched_api_seconds('run_timeout', run_timeout, true)],
        refs => ARRAY[bikesched_api_text('reference', reference, :max_key)],
        debounce_limits => ARRAY[bikesched_api_seconds('debounce_limit', debounce_limit, false)],
        metadatas => ARRAY[bikesched_api_json('metadata', metadata, :max_metadata)],
        -- Pass NULL instead of an array of NULL, so that bikesched_insert_jobs skips the work for these.
        delays => nullif(ARRAY[bikesched_api_seconds('delay', delay, false)], '{NULL}'),
        ats => nullif(ARRAY[at], '{NULL}'),
        debounces => nullif(ARRAY[bikesched_api_seconds('debounce', debounce, false)], '{NULL}'),
        start_withins => nullif(ARRAY[bikesched_api_seconds('start_within', start_within, true)], '{NULL}'),
        idempotency_keys => nullif(ARRAY[bikesched_api_text('idempotency_key', idempotency_key, :max_key)], '{NULL}'),
        groups => nullif(ARRAY[bikesched_api_text('group_key', group_key, :max_key)], '{NULL}'),
        unique_keys => nullif(ARRAY[bikesched_api_text('unique_key', unique_key, :max_key)], '{NULL}'));
    RETURN coalesce(existing_ids[1], id);
END $$;

-- Returns the event's id, or that of the event which already holds its idempotency_key.
CREATE OR REPLACE FUNCTION bikesched_publish(
    name text, key text, payload anycompatible DEFAULT NULL::text, idempotency_key text DEFAULT NULL,
    reference text DEFAULT NULL, ttl interval DEFAULT NULL
) RETURNS uuid LANGUAGE plpgsql :settings AS $$
DECLARE
    id uuid := bikesched_api_id();
    existing_ids uuid[];
BEGIN
    IF name IS NULL OR key IS NULL THEN
        RAISE invalid_parameter_value
        USING MESSAGE = CASE WHEN name IS NULL THEN 'name' ELSE 'key' END || ' must not be NULL';
    END IF;
    existing_ids := bikesched_insert_events(
        shared => false, ids => ARRAY[id],
        names => ARRAY[bikesched_api_name('name', name)],
        keys => ARRAY[bikesched_api_text('key', key, :max_key)],
        payloads => ARRAY[coalesce(bikesched_api_json('payload', payload, :max_payload), 'null')],
        idempotency_keys => nullif(ARRAY[bikesched_api_text('idempotency_key', idempotency_key, :max_key)], '{NULL}'),
        refs => ARRAY[bikesched_api_text('reference', reference, :max_key)],
        ttls => ARRAY[bikesched_api_seconds('ttl', coalesce(ttl, make_interval(secs => :event_ttl)), true)]);
    RETURN coalesce(existing_ids[1], id);
END $$;
