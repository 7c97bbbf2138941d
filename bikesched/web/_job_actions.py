"""Retrying, cancelling, running and deleting jobs: the question, and then the change."""

from __future__ import annotations

from collections import Counter
from hashlib import sha256
from typing import Any, cast

from starlette.responses import Response

from bikesched import (
    Admin,
    DeleteCount,
    InvalidArgument,
    JobInfo,
    RetryCount,
    RetryPlan,
    RetryRefused,
    SerializationError,
)
from bikesched._app.internal import ACTS_ON, Action, WrittenResult
from bikesched._base.wording import plural
from bikesched.web import _fields as fields
from bikesched.web._context import RequestContext
from bikesched.web._pages import EXCERPT_SIZE, PAGE_SIZE

FIRST_SELECTION = 1_000  # Checking more jobs than this makes a page slow, so that is done only when asked for.

_DONE = {
    "retry": "Retried",
    "cancel": "Cancelled",
    "run_now": "Brought forward",
    "delete": "Deleted",
    "accept_changes": "Released",
}


async def confirm(context: RequestContext) -> Response:
    """The form names the jobs that were counted and not the filter, which may match others by the time it is sent."""
    admin, action = context.bikesched.admin, cast(Action, context.action(_DONE))
    chosen = {name: value for name, value in context.query.items() if name not in (*fields.RETRY_OPTIONS, "whole")}
    filters = fields.job_filter(chosen)
    if text := filters.pop("search", None):
        filters["id"] = [job.id for job in await admin.search(text, limit=PAGE_SIZE, **filters)]
    options = fields.retry_options(context.query)
    limit = None if "whole" in context.query else FIRST_SELECTION
    selection = await admin.select(action, all=not filters, limit=limit, **options, **filters)
    plans = [await admin.preview_retry(job.id, **options) for job in selection.examples if action == "retry"]
    steps = Counter((step.name, str(step)) for plan in plans for step in plan.steps)
    refusal = await _a_refusal(admin, filters, options) if selection.refused else None
    return await context.page("confirm", selection=selection, chosen=chosen, steps=steps, refusal=refusal)


async def _a_refusal(admin: Admin, filters: dict[str, Any], options: dict[str, Any]) -> tuple[JobInfo, str] | None:
    """One of the newest matching jobs that would refuse the retry, and its reason."""
    for job in await admin.jobs(**{"state": ACTS_ON["retry"], **filters}, limit=EXCERPT_SIZE):
        if job.state in ACTS_ON["retry"] and (reason := (await admin.preview_retry(job.id, **options)).refusal):
            return job, reason
    return None


async def on_jobs(context: RequestContext) -> Response:
    admin, action, form = context.bikesched.admin, context.action(_DONE), context.form
    job_id = fields.job_filter(context.query).get("id")
    arguments: dict[str, Any] = {"actor": context.user}
    if job_id and "selection" not in form:
        arguments |= {"id": job_id, "token": context.token}
    else:
        arguments["selection"] = fields.required(form, "selection")
    if action == "cancel":
        arguments |= {"reason": form.get("reason"), "compensate": "keep_steps" not in form}
    elif action == "retry":
        arguments |= fields.retry_options(form)
        if job_id and await _plan_has_changed(context, job_id):
            back = context.url(f"jobs/{job_id}/retry", fields.retry_options(form))
            return context.redirect(back, "The job has changed since you looked. This is what a retry would do now.")
    count = await getattr(admin, action)(**arguments)
    if job_id and (await admin.jobs(id=job_id)).items:
        back = context.url(f"jobs/{job_id}")
    else:
        back = context.url("jobs", context.query, id=None)
    return context.redirect(back, _outcome(action, count, fields.whole_number(form, "count") or 1))


def _outcome(action: str, count: int, asked: int) -> str:
    refused = count.refused if isinstance(count, RetryCount) else 0
    sentences = [f"{_DONE[action]} {plural(count, 'job')}."] if count else []
    if refused:
        sentences.append(f"{plural(refused, 'job')} refused. A job's own Retry page says why.")
    if pending := count.pending if isinstance(count, DeleteCount) else 0:
        sentences.append(f"{plural(pending, 'job')} will be deleted once undone.")
    if (rest := asked - count - refused - pending) > 0:
        sentences.append(f"Left {plural(rest, 'job')} that had changed in the meantime.")
    return " ".join(sentences)


async def retry_form(context: RequestContext) -> Response:
    admin = context.bikesched.admin
    job = (await admin.job(context.job_id, values=False)).info
    plan = await admin.preview_retry(job.id, **fields.retry_options(context.query))
    return await context.page("retry", job=job, plan=plan, digest=_digest(plan))


async def _plan_has_changed(context: RequestContext, job_id: str) -> bool:
    """Whether other steps would run than were shown. A job that would refuse needs no such check."""
    if "plan" not in context.form:
        return False
    plan = await context.bikesched.admin.preview_retry(job_id, **fields.retry_options(context.form))
    return plan.refusal is None and _digest(plan) != context.form["plan"]


def _digest(plan: RetryPlan) -> str:
    return sha256(repr(plan).encode()).hexdigest()


async def resolve_form(context: RequestContext, problem: str | None = None) -> Response:
    job = (await context.bikesched.admin.job(context.job_id, values=False)).info
    return await context.form_page("resolve", problem, job=job, step=fields.required(context.query, "step"))


async def resolve(context: RequestContext) -> Response:
    admin, form, step = context.bikesched.admin, context.form, fields.required(context.query, "step")
    try:
        outcome: dict[str, Any] = {"no_effect": True}
        if fields.required(form, "outcome") == "result":
            outcome = {"result": WrittenResult(fields.json_text(form, "result"))}
        elif form.get("result", "").strip():
            raise InvalidArgument("a step that had no effect has no result. Clear it, or choose that it succeeded")
        later = fields.retry_options(form).get("later")
        await admin.resolve(context.job_id, step, **outcome, later=later, actor=context.user, token=context.token)
    except (InvalidArgument, RetryRefused, SerializationError) as error:
        return await resolve_form(context, str(error))
    return context.redirect(context.url(f"jobs/{context.job_id}"), f"Resolved the step {step!r}.")
