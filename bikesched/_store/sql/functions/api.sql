-- The public SQL functions, for triggers and other languages. They check what `schedule` and `publish` check, and join
-- the caller's transaction. _store/scripts.py fills in the limits from the Python constants. The payload limit is the
-- default of `max_payload`, which is a setting of each producer and is not stored in the database.

CREATE OR REPLACE FUNCTION bikesched_api_require(condition boolean, error_message text)
RETURNS void LANGUAGE plpgsql :settings AS $$
BEGIN
    IF NOT condition THEN  -- NULL passes: the argument was left out
        RAISE invalid_parameter_value USING MESSAGE = error_message;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION bikesched_api_text(argument text, value text, max_length integer) RETURNS text
LANGUAGE plpgsql STRICT :settings AS $$
DECLARE
    characters integer := length(convert_to(value, 'UTF8'), 'UTF8');  -- length(value) counts bytes in SQL_ASCII
BEGIN
    PERFORM bikesched_api_require(characters BETWEEN 1 AND max_length,
        format('%s must have 1 to %s characters, not %s', argument, max_length, characters));
    RETURN value;
END $$;

CREATE OR REPLACE FUNCTION bikesched_api_name(argument text, value text)
RETURNS text LANGUAGE plpgsql STRICT :settings AS $$
BEGIN
    PERFORM bikesched_api_require(value COLLATE "C" !~ E'[\\x01-\\x1f]',
        argument || ' must not contain a control character');
    RETURN bikesched_api_text(argument, value, :max_name);
END $$;

CREATE OR REPLACE FUNCTION bikesched_api_seconds(argument text, value interval, positive boolean)
RETURNS double precision
LANGUAGE plpgsql STRICT :settings AS $$
DECLARE
    seconds double precision := date_part('epoch', value);
BEGIN
    PERFORM bikesched_api_require(seconds BETWEEN 0 AND :max_seconds AND NOT (positive AND seconds = 0),
        format('%s must be %s and at most 1,000 years, not %s',
               argument, CASE WHEN positive THEN 'more than zero' ELSE 'zero or more' END, value));
    RETURN seconds;
END $$;

-- Text is taken to be JSON already. Any other value, a whole row too, is converted.
CREATE OR REPLACE FUNCTION bikesched_api_json(argument text, value anyelement, max_bytes integer) RETURNS text
LANGUAGE plpgsql STRICT :settings AS $$
DECLARE
    is_text boolean := pg_typeof(value) IN ('text'::regtype, 'varchar'::regtype, 'bpchar'::regtype);
    encoded text := CASE WHEN is_text THEN value::text ELSE to_json(value)::text END;
BEGIN
    PERFORM bikesched_api_require(octet_length(encoded) <= max_bytes,
        format('%s has %s bytes, and the limit is %s', argument, octet_length(encoded), max_bytes));
    PERFORM encoded::json WHERE is_text;
    RETURN encoded;
END $$;

-- A UUIDv7: 48 bits of milliseconds, the version, 12 bits within the millisecond, then a UUIDv4's second half.
CREATE OR REPLACE FUNCTION bikesched_api_id() RETURNS uuid LANGUAGE plpgsql :settings AS $$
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
BEGIN
    PERFORM bikesched_api_require(condition, error_message) FROM (VALUES
        (name IS NOT NULL, 'name must not be NULL'),
        (num_nonnulls(delay, at, debounce) <= 1, 'only one of delay, at and debounce can be given'),
        (debounce IS NULL OR unique_key IS NOT NULL, 'debounce needs a unique_key'),
        (debounce_limit IS NULL OR debounce IS NOT NULL, 'debounce_limit needs a debounce'),
        (at >= '0001-01-02Z' AND at < '9999-12-31Z', 'at is out of range'),
        (priority >= -:max_int, 'priority must be from -2,147,483,647 to 2,147,483,647'),
        (attempts >= 1, 'attempts must be 1 or more'),
        (jsonb_typeof(metadata) = 'object', 'metadata must be a JSON object'),
        -- Python could not parse such metadata, so every listing that includes the job would fail.
        (NOT metadata @? 'strict $.**{:too_deep}', 'metadata is nested more than :max_depth levels deep'),
        (NOT metadata @? 'strict $.** ? (@.abs() >= 1e4000)', 'metadata has a number of more than 4,000 digits')
    ) AS rule (condition, error_message) WHERE NOT condition;
    existing_ids := bikesched_insert_jobs(
        shared => false, resent => false, keep_history => NULL, ids => ARRAY[id],
        payloads => ARRAY[coalesce(bikesched_api_json('payload', payload, :max_payload), 'null')],
        names => ARRAY[bikesched_api_name('name', name)],
        queues => ARRAY[bikesched_api_name('queue', queue)],
        priorities => ARRAY[priority],
        delays => ARRAY[bikesched_api_seconds('delay', delay, false)],
        ats => ARRAY[at],
        attempts => ARRAY[attempts],
        run_timeouts => ARRAY[bikesched_api_seconds('run_timeout', run_timeout, true)],
        -- Pass NULL instead of an array of NULL, so that bikesched_insert_jobs skips the work for these three.
        idempotency_keys => nullif(ARRAY[bikesched_api_text('idempotency_key', idempotency_key, :max_key)], '{NULL}'),
        groups => nullif(ARRAY[bikesched_api_text('group_key', group_key, :max_key)], '{NULL}'),
        unique_keys => nullif(ARRAY[bikesched_api_text('unique_key', unique_key, :max_key)], '{NULL}'),
        refs => ARRAY[bikesched_api_text('reference', reference, :max_key)],
        debounces => ARRAY[bikesched_api_seconds('debounce', debounce, false)],
        debounce_limits => ARRAY[bikesched_api_seconds('debounce_limit', debounce_limit, false)],
        start_withins => ARRAY[bikesched_api_seconds('start_within', start_within, true)],
        metadatas => ARRAY[bikesched_api_json('metadata', metadata, :max_metadata)]);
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
    PERFORM bikesched_api_require(name IS NOT NULL, 'name must not be NULL'),
            bikesched_api_require(key IS NOT NULL, 'key must not be NULL');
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
