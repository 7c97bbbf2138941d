"""Retrying one job by hand and resolving its steps, for handles and for `admin`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any, cast
from uuid import UUID

from bikesched._base.arguments import flag
from bikesched._base.errors import JobNotFound, RetryRefused, WrongType
from bikesched._codec.written_json import load_written
from bikesched._model.audit import Call
from bikesched._model.retry_plan import (
    NEED_LATER,
    REFUSALS,
    RetryAction,
    RetryPlan,
    RetryReason,
    RetryStep,
    recorded_name,
    retry_options,
)
from bikesched._node.node import Node
from bikesched._run.context import step_key
from bikesched._run.step_types import find_step
from bikesched._store.admin import AdminStore
from bikesched._store.mailboxes import count_restarts
from bikesched._store.retries import RetryChange

MOST_NAMED = 3  # how many refusing steps a message names


class _NoResult(Enum):
    NO_RESULT = "no result"


NO_RESULT = _NoResult.NO_RESULT  # None is a result


@dataclass(frozen=True, slots=True)
class WrittenResult:
    """A step's result as JSON that an operator typed. It is parsed once the step's type is known."""

    text: str


async def preview(node: Node, job_id: UUID, options: Mapping[str, object]) -> RetryPlan:
    changes = await node.store.plan_retry(job_id, options)
    refusals = _refusals(job_id, changes)
    jobs = {change["job_id"]: n for n, change in enumerate(changes) if change["step"] is None}
    steps = [change for change in changes if change["step"] is not None and change["action"] != "refuse"]
    steps.sort(key=lambda change: (jobs[change["job_id"]], change["sequence"]))
    restarts = await node.store.run(partial(count_restarts, job_ids=list(jobs)))
    return RetryPlan(
        job_id,
        _explain(job_id, refusals, options) if refusals else None,
        bool(refusals) and all(change["reason"] in NEED_LATER for change in refusals),
        changes[0]["action"] == "unwind",
        tuple(_step(change, restarts.get(change["job_id"])) for change in steps),
        len(jobs) - 1,
    )


async def retry(node: Node, job_id: UUID, options: Mapping[str, object], call: Call | None = None) -> bool:
    """Returns False if a plain retry meets a job in the wrong state. Any other refusal raises."""
    changes = await node.store.retry(job_id, options, call or Call.of(None, node.context.node_name))
    if not (refusals := _refusals(job_id, changes)):
        return True
    if refusals[0]["reason"] in ("live", "succeeded", "occurrence") and not options.keys() & {"from_step", "resolve"}:
        return False
    raise RetryRefused(job_id, _explain(job_id, refusals, options))


async def resolve(
    node: Node, job_id: UUID, step: str, result: object, no_effect: bool, later: object, call: Call | None = None
) -> None:
    options, step = retry_options(later), recorded_name(step, "step")
    if flag(no_effect, "no_effect") == (result is not NO_RESULT):
        raise WrongType("give either the step's result or no_effect=True")
    resolution: dict[str, object] = {"step": step}
    if not no_effect:
        if (detail := await AdminStore(node.store).job_detail(job_id, True, as_stored=True)) is None:
            raise JobNotFound(job_id)
        what = f"the result of step {step!r}"
        plan = await find_step(node.context, detail, step)
        codec = plan and plan.codec
        if isinstance(result, WrittenResult):
            result = load_written(result.text, codec.annotation if codec else Any)
        if plan and codec:
            resolution |= {"result": codec.dump(result, what), "undoable": plan.compensate is not None}
        else:
            resolution["result"] = node.context.builder.codecs.dump_untyped(result, what)
    await retry(node, job_id, {**options, "resolve": resolution}, call)


def _refusals(job_id: UUID, changes: list[RetryChange]) -> list[RetryChange]:
    if not changes:
        raise JobNotFound(job_id)
    return sorted((change for change in changes if change["action"] == "refuse"), key=lambda c: c["sequence"] or 0)


def _explain(job_id: UUID, refusals: list[RetryChange], options: Mapping[str, object]) -> str:
    """Gives every reason, since one `later=` answers them all."""
    by_reason: dict[str, list[RetryChange]] = {}
    for change in refusals:
        by_reason.setdefault(change["reason"], []).append(change)
    return ". Also, ".join(_explain_alike(job_id, alike, options) for alike in by_reason.values())


def _explain_alike(job_id: UUID, alike: list[RetryChange], options: Mapping[str, object]) -> str:
    names = [
        f"step {change['step'] or options.get('from_step')!r}"
        + (f" of its child {change['job_id']}" if change["job_id"] != job_id else "")
        for change in alike[:MOST_NAMED]
    ]
    more = f" and {len(alike) - MOST_NAMED:,} more" if len(alike) > MOST_NAMED else ""
    return REFUSALS[alike[0]["reason"]].format(step=", ".join(names) + more)


def _step(change: RetryChange, restarts: int | None) -> RetryStep:
    job_id, name, kind = UUID(int=change["job_id"].int), change["step"] or "", change["kind"]
    key = step_key(job_id, restarts, change["generation"], name) if kind in ("step", "transaction", "poll") else None
    action, reason = cast(RetryAction, change["action"]), cast(RetryReason, change["reason"])
    return RetryStep(job_id, name, kind, action, reason, key, change["new_key"], change["undo_first"])
