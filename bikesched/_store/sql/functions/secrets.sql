-- Texts that have passed through a serializer of the user's own: see _codec/concealing.py and _codec/keyring.py.

CREATE OR REPLACE FUNCTION bikesched_is_concealed(text text) RETURNS boolean
IMMUTABLE RETURN strpos(text, E'\n$concealed:') > 0;

-- The start of an error's message or of a reason. A concealed one cannot be cut, so it stays whole or is dropped.
CREATE OR REPLACE FUNCTION bikesched_shortened(text text, characters integer) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN NOT bikesched_is_concealed(text) THEN bikesched_left(text, characters)
                WHEN octet_length(text) <= 2 * characters + 200 THEN text
                ELSE ltrim(bikesched_left(bikesched_headline(text), characters) || ' [too long to copy]') END
$$;

-- The start of a value, for operators. A ciphertext can be read only whole, so more of it is sent.
CREATE OR REPLACE FUNCTION bikesched_preview(stored text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT bikesched_left(stored, CASE WHEN starts_with(stored, '$bk1:') AND octet_length(stored) <= 32000
                                       THEN 32000 ELSE 4000 END)
$$;

-- Whether a step's error is the one that failed its job, although the handler may have caught it.
CREATE OR REPLACE FUNCTION bikesched_is_same_misuse(job_error jsonb, step text, step_error jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT job_error->>'type' IN ('SerializationError', 'UsageError') AND job_error->>'type' = step_error->>'type'
       AND CASE WHEN bikesched_is_concealed(job_error->>'message')
                THEN strpos(bikesched_headline(job_error->>'message'), 'in step ''' || step || '''')
                ELSE strpos(job_error->>'message', step_error->>'message') END > 0
$$;
