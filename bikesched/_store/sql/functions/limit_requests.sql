-- What a node's steps ask of limits, and give back to them. _store/limits.py makes the batches.

-- Gives a step its share of all its budgets, or else puts it in line. The `verdict` is 'granted', with the times of the
-- rates' entries; 'wait'; 'soon', when it should ask again after `seconds`; or 'unfit', when a cost can never fit the
-- limit that is in force. A request with no budgets only takes the step out of line.
CREATE OR REPLACE FUNCTION bikesched_request_shares(
    node uuid, holder bigint, job uuid, step_name text, budgets bytea[], costs integer[], places integer[], share text,
    OUT verdict text, OUT seconds double precision, OUT times timestamptz[]
) LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    waiter bikesched_limit_queue;
    arrival bigint;
    promised boolean;
    lacking bytea;
    wait double precision;
BEGIN
    SELECT * INTO waiter FROM bikesched_limit_queue w WHERE w.job_id = job AND w.step = step_name;
    IF (waiter.budgets, waiter.costs, waiter.places) = (budgets, costs, places) THEN
        verdict := 'wait';
        RETURN;
    ELSIF FOUND THEN  -- its handler has changed
        PERFORM bikesched_leave_line(waiter);
    END IF;
    SELECT coalesce(min(p.arrival), waiter.arrival), count(*) FILTER (
               WHERE p.cost >= costs[array_position(budgets, p.digest)]
                 AND p.places >= places[array_position(budgets, p.digest)]
           ) = cardinality(budgets)
    INTO arrival, promised FROM bikesched_limit_promises p WHERE p.job_id = job AND p.step = step_name;
    IF arrival = bikesched_front_of_line() THEN  -- a renewal was cut short, and no two steps in line may share an arrival
        DELETE FROM bikesched_limit_promises p WHERE p.job_id = job AND p.step = step_name;
        arrival := NULL;
        promised := false;
    ELSIF arrival IS NOT NULL AND NOT promised THEN
        DELETE FROM bikesched_limit_promises p WHERE p.job_id = job AND p.step = step_name;
    END IF;

    seconds := 0;
    FOR n IN 1 .. cardinality(budgets) LOOP
        wait := bikesched_budget_wait(budgets[n], costs[n], places[n], CASE WHEN promised THEN arrival END, promised);
        IF wait IS NULL THEN
            verdict := 'unfit';
        ELSIF NOT promised AND EXISTS (SELECT FROM bikesched_limit_lines l WHERE l.blocked_on = budgets[n]) THEN
            wait := 'Infinity';
        END IF;
        IF wait > seconds THEN
            seconds := wait;
            lacking := budgets[n];
        END IF;
    END LOOP;
    IF verdict IS NULL AND promised AND seconds > 0 AND seconds <= 2 * bikesched_wake_ahead() THEN
        verdict := 'soon';
        RETURN;
    ELSIF arrival IS NOT NULL THEN
        DELETE FROM bikesched_limit_promises p WHERE p.job_id = job AND p.step = step_name;
    END IF;
    IF verdict IS NULL AND seconds > 0 THEN
        verdict := 'wait';
        PERFORM bikesched_join_line(job, step_name, budgets, costs, places, share, arrival, lacking);
    ELSIF verdict IS NULL THEN
        verdict := 'granted';
        FOR n IN 1 .. cardinality(budgets) LOOP
            times[n] := bikesched_take_from_budget(budgets[n], costs[n], places[n], node, holder);
        END LOOP;
    END IF;
END $$;

-- Takes a step's costs once more, since it has waited so long for a worker that its entries may have left their windows.
-- It has had its turn, so it goes before all that are in line, and a promise keeps them back until the rates have room.
CREATE OR REPLACE FUNCTION bikesched_renew_shares(
    job uuid, step_name text, budgets bytea[], costs integer[],
    OUT verdict text, OUT seconds double precision, OUT times timestamptz[]
) LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM bikesched_limit_promises p WHERE p.job_id = job AND p.step = step_name;
    SELECT max((bikesched_rate_room(share.budget, l.rate_count, l.rate_per, share.cost)).free_in) INTO seconds
    FROM unnest(budgets, costs) AS share (budget, cost)
    JOIN bikesched_budgets b ON b.digest = ANY (ARRAY[share.budget]) JOIN bikesched_limits l ON l.name = ANY (ARRAY[b.name]);
    IF seconds > 0 THEN
        verdict := 'soon';
        seconds := least(seconds, 1);  -- it asks again before the promise lapses
        INSERT INTO bikesched_limit_promises
        SELECT job, step_name, share.budget, bikesched_front_of_line(), (bikesched_rate_time()).latest,
               share.cost, 0, false
        FROM unnest(budgets, costs) AS share (budget, cost);
    ELSE
        verdict := 'granted';
        FOR n IN 1 .. cardinality(budgets) LOOP
            times[n] := bikesched_take_from_budget(budgets[n], costs[n], 0, NULL, NULL);
        END LOOP;
    END IF;
END $$;

-- Applies a node's batch, in one commit. Each argument is a JSON array with the columns listed where it is read, and
-- `budget` is a position in `used`, from 1. Returns a row for each request, and for each charge that has a holder.
-- It fails if another transaction has locked a row that it needs, and the node then sends the batch in parts.
CREATE OR REPLACE FUNCTION bikesched_use_limits(
    node uuid, declared text, used text, holds text, refunds text, charges text, pauses text, requests text
) RETURNS TABLE (holder bigint, verdict text, seconds double precision, times timestamptz[])
LANGUAGE plpgsql :settings SET lock_timeout = '50ms' AS $$
DECLARE
    given record;
    digests bytea[];
    earlier bytea[];
    outdated integer[];
    item record;
    answers jsonb := '{}';
BEGIN
    PERFORM bikesched_declare_limits(node, declared, false);
    SELECT array_agg(bikesched_budget_digest(entry->>0, entry->>1) ORDER BY n) AS digests,
           array_agg(entry->>0 ORDER BY n) AS names, array_agg(entry->>1 ORDER BY n) AS keys
    INTO given FROM jsonb_array_elements(used::jsonb) WITH ORDINALITY AS e (entry, n);
    digests := given.digests;
    -- A deploy has added a rate or a concurrency to these, or taken one away, so the node's needs are of the wrong kind.
    outdated := ARRAY(
        SELECT unnest(array_positions(given.names, own.name COLLATE "default"))
        FROM jsonb_populate_recordset(NULL::bikesched_limits, declared::jsonb) own
        JOIN bikesched_limits l ON l.name = ANY (ARRAY[own.name])
        WHERE (l.rate_count IS NULL, l.concurrency IS NULL) <> (own.rate_count IS NULL, own.concurrency IS NULL));
    -- A step may be in line for other budgets than it now asks for.
    earlier := ARRAY(
        SELECT asked.budget FROM jsonb_to_recordset(requests::jsonb) AS r (job uuid, step text) CROSS JOIN LATERAL (
            SELECT unnest(w.budgets) FROM bikesched_limit_queue w WHERE w.job_id = r.job AND w.step = r.step
            UNION ALL SELECT p.digest FROM bikesched_limit_promises p WHERE p.job_id = r.job AND p.step = r.step
        ) AS asked (budget));
    PERFORM bikesched_lock_budgets(digests || earlier);
    INSERT INTO bikesched_budgets (digest, name, key, expires_at)
    SELECT b.*, bikesched_now() FROM unnest(digests, given.names, given.keys) AS b (digest, name, key)
    WHERE (SELECT true FROM bikesched_budgets known WHERE known.digest = b.digest) IS NULL;

    FOR item IN SELECT * FROM jsonb_to_recordset(holds::jsonb) AS h (holder bigint, places integer) LOOP
        IF item.places = 0 THEN
            DELETE FROM bikesched_limit_holders h WHERE h.node_id = node AND h.number = item.holder;
        ELSE
            UPDATE bikesched_limit_holders h SET places = item.places
            WHERE h.node_id = node AND h.number = item.holder AND h.places > item.places;
        END IF;
    END LOOP;
    PERFORM bikesched_refund_rate(digests[r.budget], array_agg(r.at), array_agg(r.amount))
    FROM jsonb_to_recordset(refunds::jsonb) AS r (budget integer, at timestamptz, amount integer) GROUP BY r.budget;
    FOR item IN SELECT * FROM jsonb_to_recordset(charges::jsonb) AS c (budget integer, amount integer, holder bigint) LOOP
        times := ARRAY[bikesched_take_from_budget(digests[item.budget], item.amount, 0, node, NULL)];
        RETURN QUERY SELECT item.holder, 'granted', 0::float8, times WHERE item.holder IS NOT NULL;
    END LOOP;
    FOR item IN SELECT * FROM jsonb_to_recordset(pauses::jsonb) AS p (budget integer, delay float8, at timestamptz) LOOP
        UPDATE bikesched_budgets b SET paused_until = greatest(b.paused_until, bikesched_after(
            (bikesched_rate_time()).latest, coalesce(item.delay, bikesched_seconds(bikesched_now(), item.at))))
        WHERE b.digest = digests[item.budget];
        PERFORM bikesched_notify('poll');  -- the nodes give up their reserves
    END LOOP;

    FOR item IN
        SELECT r.*, ARRAY(SELECT digests[n] FROM unnest(r.budgets) n) AS digests
        FROM jsonb_to_recordset(requests::jsonb) AS r (
            holder bigint, job uuid, step text, budgets integer[], costs integer[], places integer[], share text,
            renews boolean, adapted boolean)
    LOOP
        holder := item.holder;
        IF item.renews THEN
            SELECT * INTO verdict, seconds, times FROM bikesched_renew_shares(item.job, item.step, item.digests, item.costs);
        ELSIF item.budgets && outdated AND item.adapted IS NOT TRUE THEN
            verdict := 'outdated';
        ELSIF item.job IS NOT NULL THEN
            SELECT * INTO verdict, seconds, times FROM bikesched_request_shares(
                node, holder, item.job, item.step, item.digests, item.costs, item.places, item.share);
        -- A reserve, from which the node serves its steps for a moment, leaves at least as much to the others.
        ELSIF NOT EXISTS (SELECT FROM bikesched_limit_line_budgets l WHERE l.digest = item.digests[1])
              AND bikesched_budget_wait(item.digests[1], 2::bigint * item.costs[1], 2::bigint * item.places[1]) = 0 THEN
            verdict := 'granted';
            times := ARRAY[bikesched_take_from_budget(item.digests[1], item.costs[1], item.places[1], node, holder)];
        ELSE
            verdict := 'unfit';
        END IF;
        IF verdict = 'wait' THEN
            answers := answers || jsonb_build_object(holder, ARRAY[item.job::text, item.step]);
        ELSE
            RETURN NEXT;
        END IF;
    END LOOP;

    IF NOT bikesched_serve_unlocked_lines(ARRAY(
        SELECT DISTINCT budget FROM unnest(digests || earlier) budget
        WHERE (SELECT true FROM bikesched_limit_lines l WHERE l.blocked_on = budget LIMIT 1)
           OR (SELECT b.ready_at IS NOT NULL FROM bikesched_budgets b WHERE b.digest = budget)))
    THEN
        RAISE lock_not_available;
    END IF;
    -- A step that has been served already need not release its job.
    RETURN QUERY
    SELECT a.key::bigint, coalesce((SELECT 'wait' FROM bikesched_limit_queue w
                                    WHERE w.job_id = (a.value->>0)::uuid AND w.step = a.value->>1), 'soon'),
           0::float8, NULL::timestamptz[]
    FROM jsonb_each(answers) a;
END $$;

-- Frees the places that a node has on record up to the holder `newest`, apart from those that it still `holds`. A
-- statement that the node had given up on may have been carried out after all.
CREATE OR REPLACE FUNCTION bikesched_free_lost_places(node uuid, newest bigint, holds bigint[])
RETURNS void LANGUAGE plpgsql :settings SET lock_timeout = '50ms' AS $$
DECLARE
    budgets bytea[] := ARRAY(SELECT DISTINCT h.digest FROM bikesched_limit_holders h
                             WHERE h.node_id = node AND h.number <= newest AND h.number <> ALL (holds));
BEGIN
    PERFORM bikesched_lock_budgets(budgets);
    DELETE FROM bikesched_limit_holders h
    WHERE h.node_id = node AND h.number <= newest AND h.number <> ALL (holds) AND h.digest || bytea '' = ANY (budgets);
    IF NOT bikesched_serve_unlocked_lines(budgets) THEN
        RAISE lock_not_available;
    END IF;
END $$;
