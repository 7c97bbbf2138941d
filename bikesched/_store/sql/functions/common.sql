-- What all later files use: the clock, digests, lanes, locks, the history, and the ways in which one transaction tells
-- others to look. Tables hold all state: a lost notification costs time only.

-- The test harness replaces this function to shift time. now() would lag by the transaction's age.
CREATE OR REPLACE FUNCTION bikesched_now() RETURNS timestamptz RETURN clock_timestamp();

CREATE OR REPLACE FUNCTION bikesched_after(moment timestamptz, seconds double precision) RETURNS timestamptz
STABLE RETURN moment + seconds * interval '1 second';

CREATE OR REPLACE FUNCTION bikesched_seconds(since timestamptz, until timestamptz) RETURNS double precision
STABLE RETURN date_part('epoch', until) - date_part('epoch', since);

-- A column of so many rows, which the client sends as one element if they are all the same.
CREATE OR REPLACE FUNCTION bikesched_unfolded(folded anyarray, rows integer) RETURNS anyarray LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN cardinality(folded) < rows THEN array_fill(folded[1], ARRAY[rows]) ELSE folded END
$$;

-- A name and a key together may be too long for an index entry. No name holds a tab.
CREATE OR REPLACE FUNCTION bikesched_digest(name text, key text) RETURNS bytea
STABLE RETURN substr(sha256(convert_to(name || E'\t' || key, 'UTF8')), 1, 16);

-- First starts queue apart because only they count against a rate, and repeat suspects because they run one at a time.
-- Priorities do too, or each urgent job would send claims back over the dead index entries of all the others;
-- but only 201 of them, so that a priority of its own for every job does not make a lane for every job.
CREATE OR REPLACE FUNCTION bikesched_lane(name text, queue text, priority integer, begun integer, crashes integer) RETURNS text
IMMUTABLE RETURN name || E'\t' || queue || E'\t' || least(greatest(priority, -100), 100)::text
    || CASE WHEN begun = 0 THEN E'\tfirst' WHEN crashes >= 2 THEN E'\tsuspect' ELSE E'\tagain' END;

-- Channels and advisory locks belong to the whole database, so ours are named after this schema's table.
CREATE OR REPLACE FUNCTION bikesched_channel() RETURNS text
STABLE RETURN 'bikesched_' || 'bikesched_jobs'::regclass::oid::text;

CREATE OR REPLACE FUNCTION bikesched_lock(subject text) RETURNS void
RETURN pg_advisory_xact_lock('bikesched_jobs'::regclass::oid::integer, hashtext(subject));

CREATE OR REPLACE FUNCTION bikesched_lock_shared(subject text) RETURNS void
RETURN pg_advisory_xact_lock_shared('bikesched_jobs'::regclass::oid::integer, hashtext(subject));

-- A message is a word and its arguments, a line each.
CREATE OR REPLACE FUNCTION bikesched_notify(message text) RETURNS void RETURN pg_notify(bikesched_channel(), message);

-- A lane has a new job, at that place or later.
CREATE OR REPLACE FUNCTION bikesched_notify_lane(lane text, head bytea) RETURNS void
RETURN bikesched_notify(E'lane\n' || lane || E'\n' || encode(head, 'hex'));

-- Nodes look at the timers more often than once a minute, so a later one needs no message.
CREATE OR REPLACE FUNCTION bikesched_notify_timer(word text, due timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    seconds double precision := bikesched_seconds(bikesched_now(), due);
BEGIN
    IF seconds < 60 THEN
        PERFORM bikesched_notify(word || E'\n' || greatest(seconds, 0));
    END IF;
END $$;

CREATE OR REPLACE FUNCTION bikesched_post(kind text, digests bytea[], job_ids uuid[] DEFAULT NULL, names text[] DEFAULT NULL)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF cardinality(digests) > 0 OR cardinality(job_ids) > 0 THEN
        INSERT INTO bikesched_inbox (kind, digest, job_id, name)
        SELECT DISTINCT bikesched_post.kind, unnest(digests), unnest(job_ids), unnest(names);
        PERFORM bikesched_notify('inbox');
    END IF;
END $$;

-- Tells the nodes of jobs that were put in line: in a lane, on a timer, or at their group's gate.
CREATE OR REPLACE FUNCTION bikesched_announce(lane text, priority integer, run_at timestamptz, wake_at timestamptz, groups bytea[])
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF lane IS NOT NULL THEN
        PERFORM bikesched_notify_lane(lane, bikesched_sort_key(priority, run_at));
    END IF;
    IF wake_at IS NOT NULL THEN
        PERFORM bikesched_notify_timer('timer', wake_at);
    END IF;
    IF groups IS NOT NULL THEN
        PERFORM bikesched_post('group', groups);
    END IF;
    RETURN true;
END $$;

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
