"""Each of these takes one rule of recovery out of the engine, which the model must then notice."""

import re
from contextlib import asynccontextmanager, nullcontext
from typing import NamedTuple
from unittest import mock

import asyncpg

from bikesched._run.mark import Mark
from tests.recovery.model import world

ROUND = 20


class Mutation(NamedTuple):
    fault: str  # what the model must report
    seeds: tuple[int, ...] = ()  # known to show it, and tried first
    function: str | None = None  # the SQL function in which `pattern` becomes `replacement`. None: jobs have no mark
    pattern: str = ""
    replacement: str = ""


MUTATIONS = {
    "a retry reopens failures that were caught": Mutation(
        "paid twice",
        (1005, 1012),
        "retry_facts",
        r"s\.name = ANY \(j\.ended_by\)",
        "s.state IN ('failed', 'timed_out')",
    ),
    "a retry gives a failed step a new key": Mutation(
        "paid twice", (1031,), "plan_steps", r"new_keys OR d\.reason IN \(", r"\g<0>'ended_it', "
    ),
    "a retried child keeps its payload": Mutation(
        "used an undone result", (1086, 1097), "plan_steps", r"WHEN p\.after_undone AND p\.unsuccessful", "WHEN false"
    ),
    "a retry keeps the event of an undone step": Mutation(
        "used an undone result", (1002, 1008, 1011), "plan_steps", "THEN 'taken_after_undone'", "THEN NULL"
    ),
    "an attempt that was cut short is forgotten": Mutation(
        "left standing",
        (3001, 3002, 3003),
        "record_steps",
        r"unnest\(details::jsonb\[\]\) AS detail",
        "unnest(ARRAY(SELECT CASE WHEN d ? 'error' THEN d - 'compensable' - 'unknown_calls' ELSE d END"
        " FROM unnest(details::jsonb[]) d)) AS detail",
    ),
    "only children that the parent has seen are undone": Mutation(
        "left standing",
        (2007, 2017),
        "succeeded_children",
        "WHERE c.parent_id = parent",
        r"\g<0> AND EXISTS (SELECT FROM bikesched_steps s WHERE s.job_id = parent AND s.name = step"
        " AND s.kind <> 'spawn' AND s.state = 'succeeded')",
    ),
    "retention deletes the events of a failed job": Mutation(
        "never succeeded",
        (3004,),
        "expire_rest",
        r"array_remove\(.*'succeeded'\)",
        "'{scheduled,running,waiting}'::text[]",
    ),
    "a changed handler is not held": Mutation("paid twice", (3015, 3019)),
}


async def seeds_that_notice(dsn, mutation, most_seeds):
    """Plays seeds until some report the mutation's fault, and returns those."""
    rounds = [mutation.seeds, *(range(first, first + ROUND) for first in range(4000, 4000 + most_seeds, ROUND))]
    async with world(dsn) as play, _applied(dsn, mutation):
        for seeds in rounds:
            faulty = await play(seeds)
            if found := [order.seed for order in faulty if mutation.fault in " ".join(order.provider.faults)]:
                return found
    return []


@asynccontextmanager
async def _applied(dsn, mutation):
    if mutation.function is not None:
        connection = await asyncpg.connect(dsn)
        query = "SELECT pg_get_functiondef($1::text::regproc)"
        source = await connection.fetchval(query, f"bikesched_{mutation.function}")
        mutated, count = re.subn(mutation.pattern, mutation.replacement, source)
        assert count == 1, f"{mutation.pattern!r} is not in bikesched_{mutation.function} once"
        await connection.execute(mutated)
        await connection.close()
    with nullcontext() if mutation.function else mock.patch.object(Mark, "of", return_value=None):
        yield
