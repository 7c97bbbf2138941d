-- What the other files build on: the clock, digests, lanes, locks, notifications, the inbox and the history. All state
-- is in tables, so a lost notification only delays work until the next poll.

-- The test harness replaces this function to shift time. now() would lag by the transaction's age.
CREATE OR REPLACE FUNCTION bikesched_now() RETURNS timestamptz RETURN clock_timestamp();

CREATE OR REPLACE FUNCTION bikesched_after(moment timestamptz, seconds double precision) RETURNS timestamptz
STABLE RETURN moment + seconds * interval '1 second';

CREATE OR REPLACE FUNCTION bikesched_seconds(since timestamptz, until timestamptz) RETURNS double precision
STABLE RETURN date_part('epoch', until) - date_part('epoch', since);

-- Expands an array to `rows` elements. The client sends a single element when all of them are the same.
CREATE OR REPLACE FUNCTION bikesched_unfolded(folded anyarray, rows integer)
RETURNS anyarray LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN cardinality(folded) < rows THEN array_fill(folded[1], ARRAY[rows]) ELSE folded END
$$;

-- left() for users' text. In a SQL_ASCII database left() counts bytes, and would cut a UTF-8 character in two.
CREATE OR REPLACE FUNCTION bikesched_left_of_bytes(value text, characters integer) RETURNS text IMMUTABLE STRICT
RETURN array_to_string(ARRAY(
    SELECT (regexp_matches(left(value, 4 * characters), E'[^\\x80-\\xbf][\\x80-\\xbf]*', 'g'))[1] LIMIT characters), '');

-- The test of the encoding is a constant, so that the planner reduces this to left() in a UTF8 database.
CREATE OR REPLACE FUNCTION bikesched_left(value text, characters integer) RETURNS text IMMUTABLE
RETURN CASE WHEN length(E'\xc3\xa9') = 1 THEN left(value, characters)
            WHEN octet_length(value) <= characters THEN value ELSE bikesched_left_of_bytes(value, characters) END;

-- A short hash of a name and a key, which together may be too long for an index entry. No name contains a tab.
CREATE OR REPLACE FUNCTION bikesched_digest(name text, key text) RETURNS bytea
STABLE RETURN substr(sha256(convert_to(name || E'\t' || key, 'UTF8')), 1, 16);

-- A job's lane: its name, queue, priority and kind, separated by tabs.
-- The kind is 'first' for a job that has never started, or that rates count anew (see bikesched_next_lane); 'suspect' for one
-- whose node has crashed twice, since those run one at a time; and otherwise 'again'.
-- Each priority has its own lane, or every urgent job would move the cursor back over the dead index entries of the
-- others. Priorities are clamped to 201 values, so that giving each job its own does not make a lane for each job.
CREATE OR REPLACE FUNCTION bikesched_lane(name text, queue text, priority integer, begun integer, crashes integer)
RETURNS text
IMMUTABLE RETURN name || E'\t' || queue || E'\t' || least(greatest(priority, -100), 100)::text
    || CASE WHEN begun = 0 THEN E'\tfirst' WHEN crashes >= 2 THEN E'\tsuspect' ELSE E'\tagain' END;

CREATE OR REPLACE FUNCTION bikesched_lane_name(lane text) RETURNS text IMMUTABLE RETURN split_part(lane, E'\t', 1);

CREATE OR REPLACE FUNCTION bikesched_lane_queue(lane text) RETURNS text IMMUTABLE RETURN split_part(lane, E'\t', 2);

CREATE OR REPLACE FUNCTION bikesched_lane_kind(lane text) RETURNS text IMMUTABLE RETURN split_part(lane, E'\t', -1);

-- Channels and advisory locks belong to the whole database, so ours are named after this schema's table.
CREATE OR REPLACE FUNCTION bikesched_channel() RETURNS text
STABLE RETURN 'bikesched_' || 'bikesched_jobs'::regclass::oid::text;

CREATE OR REPLACE FUNCTION bikesched_lock_space() RETURNS integer
STABLE RETURN 'bikesched_jobs'::regclass::oid::integer;

CREATE OR REPLACE FUNCTION bikesched_lock(subject text) RETURNS void
RETURN pg_advisory_xact_lock(bikesched_lock_space(), hashtext(subject));

CREATE OR REPLACE FUNCTION bikesched_lock_shared(subject text) RETURNS void
RETURN pg_advisory_xact_lock_shared(bikesched_lock_space(), hashtext(subject));

-- Whether this transaction sends no notifications: see silent_callers.sql.
CREATE OR REPLACE FUNCTION bikesched_is_silent() RETURNS boolean
STABLE RETURN coalesce(current_setting('bikesched.silent', true) = bikesched_channel(), false);

-- A message is a word and its arguments, a line each. A poll must find out all that it says.
CREATE OR REPLACE FUNCTION bikesched_notify(message text) RETURNS void
RETURN CASE WHEN NOT bikesched_is_silent() THEN pg_notify(bikesched_channel(), message) END;

-- The same for what callers wait for: a job's end or its items. Nodes that run no jobs listen only to this.
CREATE OR REPLACE FUNCTION bikesched_notify_watchers(message text) RETURNS void
RETURN pg_notify(bikesched_channel() || '_ended', message);

-- Tells the nodes that a lane has new jobs, at that sort key or after it, and up to `last_key` if that is known.
CREATE OR REPLACE FUNCTION bikesched_notify_lane(lane text, sort_key bytea, last_key bytea DEFAULT NULL) RETURNS void
RETURN bikesched_notify(
    E'lane\n' || lane || E'\n' || encode(sort_key, 'hex') || E'\n' || coalesce(encode(last_key, 'hex'), ''));

-- The highest sort key of the jobs that are due at `moment`, in the lane of that priority. NULL for the two lanes that
-- hold many priorities.
CREATE OR REPLACE FUNCTION bikesched_last_key(priority integer, moment timestamptz) RETURNS bytea
IMMUTABLE RETURN CASE WHEN priority BETWEEN -99 AND 99 AND moment IS NOT NULL
                      THEN bikesched_sort_key(priority, moment, 'ffffffff-ffff-ffff-ffff-ffffffffffff') END;

-- Tells a job's node to interrupt that run. The notification may arrive late, when a retry has begun another.
CREATE OR REPLACE FUNCTION bikesched_notify_cancel(job uuid, run integer) RETURNS void
RETURN bikesched_notify(E'cancel\n' || job || E'\n' || run);

-- Tells the nodes of a new timer. They poll more often than once a minute, so a later timer needs no notification.
CREATE OR REPLACE FUNCTION bikesched_notify_timer(timer_kind text, due timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    seconds double precision := bikesched_seconds(bikesched_now(), due);
BEGIN
    IF seconds < 60 THEN
        PERFORM bikesched_notify(timer_kind || E'\n' || greatest(seconds, 0));
    END IF;
END $$;

-- Adds entries of one kind to the inbox, for bikesched_process_inbox to handle after this transaction commits.
CREATE OR REPLACE FUNCTION bikesched_add_to_inbox(
    kind text, digests bytea[], job_ids uuid[] DEFAULT NULL, names text[] DEFAULT NULL
)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF cardinality(digests) > 0 OR cardinality(job_ids) > 0 THEN
        INSERT INTO bikesched_inbox (kind, digest, job_id, name)
        SELECT DISTINCT bikesched_add_to_inbox.kind, unnest(digests), unnest(job_ids), unnest(names);
        PERFORM bikesched_notify('inbox');
    END IF;
END $$;

-- Tells the nodes of jobs that were enqueued: in a lane, on a timer, or waiting for a permit of their group. Jobs in a
-- group lane get their turn here, and would never run without it. It returns a value so that a query can count its
-- calls, which keeps the planner from leaving them out.
CREATE OR REPLACE FUNCTION bikesched_notify_enqueued(
    lane text, priority integer, run_at timestamptz, wake_at timestamptz, groups bytea[],
    lowest_id uuid DEFAULT '00000000-0000-0000-0000-000000000000',
    moment timestamptz DEFAULT NULL  -- those in a lane were all due by then
)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF bikesched_is_group_lane(lane) THEN
        PERFORM bikesched_add_turn(lane, priority, bikesched_sort_key(priority, run_at, lowest_id));
    ELSIF lane IS NOT NULL THEN
        PERFORM bikesched_notify_lane(
            lane, bikesched_sort_key(priority, run_at, lowest_id), bikesched_last_key(priority, moment));
    END IF;
    IF wake_at IS NOT NULL THEN
        PERFORM bikesched_notify_timer('timer', wake_at);
    END IF;
    IF groups IS NOT NULL THEN
        PERFORM bikesched_add_to_inbox('group', groups);
    END IF;
    RETURN true;
END $$;

-- The trigger that records each change of a job's state.
CREATE OR REPLACE FUNCTION bikesched_keep_history() RETURNS trigger LANGUAGE plpgsql :settings AS $$
DECLARE
    moment timestamptz := bikesched_now();
BEGIN
    IF NEW.state IS DISTINCT FROM OLD.state THEN
        -- A failed attempt's error is kept with the change that follows it.
        INSERT INTO bikesched_history (job_id, at, expires_at, state, attempt, node_id, error)
        VALUES (NEW.id, moment, moment + NEW.history, NEW.state, NEW.attempt, coalesce(NEW.node_id, OLD.node_id),
                CASE WHEN NEW.state NOT IN ('running', 'waiting') THEN NEW.error END);
    END IF;
    RETURN NULL;
END $$;
