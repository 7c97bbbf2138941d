"""Finding the type of an ended job's step, which only a replay of its handler can tell."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import cast

from bikesched._base.errors import SerializationError
from bikesched._model.job_detail import JobDetail
from bikesched._run.node_context import NodeContext
from bikesched._run.run import Run
from bikesched._run.steps.plan import Plan
from bikesched._run.unwind.search import find_plans
from bikesched._store.dispatch import ClaimedJob

TIMEOUT = 10.0  # for a handler that hangs before the step


async def find_step(node: NodeContext, job: JobDetail, name: str) -> Plan | None:
    """The step as the handler declares it. None if this node has no such handler, or the replay does not get there.

    No step runs, and nothing is written.
    """
    info = job.info
    handler = node.handlers.get(info.name)
    if handler is None or not info.state.ended or all(step.name != name for step in info.steps):
        return None
    claim = {
        "id": info.id, "run": 0, "payload": job.payload, "attempt": info.attempt, "max_attempts": job.max_attempts,
        "run_timeout": TIMEOUT, "reference": info.reference, "group_key": info.group, "occurrence": None,
        "metadata": json.dumps(info.metadata), "fate": None, "restarts": info.restarts, "at_risk": None,
        "created_at": info.created_at.timestamp(),
    }  # fmt: skip
    run = Run(node, handler, cast(ClaimedJob, claim), info.queue, lambda _: None)
    await run.journal.load()
    with suppress(SerializationError):  # the payload no longer fits its type
        async with find_plans(run, run.load_payload, {name}) as search:
            return plan if isinstance(plan := search.found.get(name), Plan) else None
    return None
