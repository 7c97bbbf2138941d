"""The changes that an operator can make, and the forms that lead to them."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import cast

from starlette.exceptions import HTTPException
from starlette.responses import Response

from bikesched import InvalidArgument
from bikesched._app.internal import ACTS_ON, Action, payload_type_of
from bikesched._base import arguments as check
from bikesched._base.wording import plural
from bikesched.web import _fields as fields
from bikesched.web._context import RequestContext

logger = logging.getLogger("bikesched")

_ON_JOBS = {"retry": "Retried", "cancel": "Cancelled", "run_now": "Brought forward", "delete": "Deleted"}
_ON_QUEUES = {"pause": "Paused", "resume": "Resumed"}
_ON_RECURRENCES = {**_ON_QUEUES, "run_now": "Asked for an extra run of"}


def _action_of(context: RequestContext, known: Mapping[str, str]) -> str:
    if (action := context.request.path_params["action"]) not in known:
        raise HTTPException(404, f"The action must be one of {', '.join(known)}, not {action[:50]!r}.")
    return str(action)


def _done(context: RequestContext, url: str, what: str) -> Response:
    logger.info("%s, for %r", what, context.user)
    return context.redirect(url, f"{what}.")


async def confirm(context: RequestContext) -> Response:
    admin, action = context.bikesched.admin, _action_of(context, _ON_JOBS)
    filters = fields.job_filter(context.query)
    # Leave out jobs that are created while the user reads the confirmation page.
    now = await admin.now()
    before = filters["created_before"] = min(filters.get("created_before") or now, now)
    counts = await admin.counts(**filters)
    affected = {state: counts[state] for state in ACTS_ON[cast(Action, action)] if counts[state]}
    return await context.page("confirm", action=action, affected=affected, before=before.isoformat())


async def on_jobs(context: RequestContext) -> Response:
    admin, action = context.bikesched.admin, _action_of(context, _ON_JOBS)
    filters = fields.job_filter(context.query)
    if before := fields.moment(context.form, "created_before", past=True):
        filters["created_before"] = before
    arguments = {**filters, "actor": context.user}
    if action == "cancel":
        arguments |= {"reason": context.form.get("reason"), "compensate": "keep_steps" not in context.form}
    count = await getattr(admin, action)(**arguments)
    notice = f"{_ON_JOBS[action]} {plural(count, 'job')}." if count else "No job was in a state for that."
    if action == "delete" and (await admin.jobs(limit=1, **filters)).items:
        notice = f"Deleted {plural(count, 'job')}. Others stay: they are not yet undone, or a parent needs them."
    elif "id" in filters and action == "delete":
        return context.redirect(context.url("jobs"), notice)
    if "id" in filters:
        return context.redirect(context.url(f"jobs/{filters['id']}"), notice)
    return context.redirect(context.url("jobs", context.query), notice)


async def on_queue(context: RequestContext) -> Response:
    action, queue = _action_of(context, _ON_QUEUES), context.bikesched.queue(fields.required(context.form, "queue"))
    seconds = check.optional_seconds(fields.whole_number(context.form, "seconds"), "seconds")
    await (queue.pause(seconds) if action == "pause" else queue.resume())
    back = f"jobs/{context.form['job']}" if "job" in context.form else "queues"
    return _done(context, context.url(back), f"{_ON_QUEUES[action]} the queue {queue.name!r}")


async def on_recurrence(context: RequestContext) -> Response:
    action, recurrence_id = _action_of(context, _ON_RECURRENCES), fields.required(context.form, "id")
    if not await getattr(context.bikesched.recurring(recurrence_id), action)():
        raise HTTPException(404, f"There is no recurring job {recurrence_id!r}.")
    return _done(context, context.url("recurring", context.query), f"{_ON_RECURRENCES[action]} {recurrence_id!r}")


async def schedule_form(context: RequestContext, problem: str | None = None) -> Response:
    names = sorted({name for node in await context.bikesched.admin.nodes() for name in node.handlers})
    values = context.form or context.query
    return await context.page("schedule", 400 if problem else 200, names=names, values=values, problem=problem)


async def schedule(context: RequestContext) -> Response:
    form = context.form
    try:
        name = fields.required(form, "name")
        handle = await context.bikesched.schedule(
            name,
            fields.json_value(form, "payload", payload_type_of(context.bikesched, name)),
            at=fields.moment(form, "at", past=False),
            delay=fields.duration(form, "delay"),
            priority=fields.whole_number(form, "priority"),
            queue=form.get("queue"),
            reference=form.get("reference"),
            idempotency_key=form.get("idempotency_key"),
            metadata={"scheduled_by": context.user},
        )
    except InvalidArgument as error:
        return await schedule_form(context, str(error))
    what = f"Scheduled {name!r}" if handle.created else "Scheduled nothing, as this job has that idempotency key"
    return _done(context, context.url(f"jobs/{handle.id}"), what)


async def publish_form(context: RequestContext, problem: str | None = None) -> Response:
    values, example = context.form or context.query, None
    if context.site.show_payloads and "name" in values:
        with suppress(InvalidArgument):  # the name may be the problem
            example = await _latest_payload(context, values["name"])
    return await context.page("publish", 400 if problem else 200, values=values, example=example, problem=problem)


async def _latest_payload(context: RequestContext, name: str) -> str | None:
    latest = await context.bikesched.admin.events(name=name, limit=1)
    return next((event.payload for event in latest if event.payload != "null"), None)


async def publish(context: RequestContext) -> Response:
    form = context.form
    try:
        name, key = fields.required(form, "name"), fields.required(form, "key")
        # A job that takes an event which it cannot read fails, and is undone.
        if not form.get("payload", "").strip() and await _latest_payload(context, name):
            raise InvalidArgument(f"payload is missing, and the latest {name!r} had one. To mean none, write null")
        await context.bikesched.publish(
            name,
            key,
            fields.json_value(form, "payload"),
            reference=form.get("reference"),
            idempotency_key=form.get("idempotency_key"),
        )
    except InvalidArgument as error:
        return await publish_form(context, str(error))
    back = context.url(f"jobs/{form['job']}") if "job" in form else context.url("events", name=name, key=key)
    return _done(context, back, f"Published {name!r} for the key {key!r}")
