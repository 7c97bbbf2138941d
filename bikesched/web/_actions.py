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
from bikesched.web import _fields as fields
from bikesched.web._templates import plural
from bikesched.web._visit import Visit

logger = logging.getLogger("bikesched")

_ON_JOBS = {"retry": "Retried", "cancel": "Cancelled", "run_now": "Brought forward", "delete": "Deleted"}
_ON_QUEUES = {"pause": "Paused", "resume": "Resumed"}
_ON_RECURRENCES = {**_ON_QUEUES, "run_now": "Asked for an extra run of"}


def _action_of(visit: Visit, known: Mapping[str, str]) -> str:
    if (action := visit.request.path_params["action"]) not in known:
        raise HTTPException(404, f"The action must be one of {', '.join(known)}, not {action[:50]!r}.")
    return str(action)


def _done(visit: Visit, url: str, what: str) -> Response:
    logger.info("%s, for %r", what, visit.user)
    return visit.redirect(url, f"{what}.")


async def confirm(visit: Visit) -> Response:
    admin, action = visit.bikesched.admin, _action_of(visit, _ON_JOBS)
    filters = fields.job_filter(visit.query)
    # Jobs that arrive while somebody reads the question are not what they agree to.
    now = await admin.now()
    before = filters["created_before"] = min(filters.get("created_before") or now, now)
    counts = await admin.counts(**filters)
    affected = {state: counts[state] for state in ACTS_ON[cast(Action, action)] if counts[state]}
    return await visit.page("confirm", action=action, affected=affected, before=before.isoformat())


async def on_jobs(visit: Visit) -> Response:
    admin, action = visit.bikesched.admin, _action_of(visit, _ON_JOBS)
    filters = fields.job_filter(visit.query)
    if before := fields.moment(visit.form, "created_before"):
        filters["created_before"] = before
    arguments = {**filters, "actor": visit.user}
    if action == "cancel":
        arguments |= {"reason": visit.form.get("reason"), "compensate": "keep_steps" not in visit.form}
    count = await getattr(admin, action)(**arguments)
    notice = f"{_ON_JOBS[action]} {plural(count, 'job')}." if count else "No job was in a state for that."
    if action == "delete" and (await admin.jobs(limit=1, **filters)).items:
        notice = f"Deleted {plural(count, 'job')}. Others stay: they are not yet undone, or a parent needs them."
    elif "id" in filters and action == "delete":
        return visit.redirect(visit.url("jobs"), notice)
    if "id" in filters:
        return visit.redirect(visit.url(f"jobs/{filters['id']}"), notice)
    return visit.redirect(visit.url("jobs", visit.query), notice)


async def on_queue(visit: Visit) -> Response:
    action, queue = _action_of(visit, _ON_QUEUES), visit.bikesched.queue(fields.required(visit.form, "queue"))
    seconds = check.optional_seconds(fields.whole_number(visit.form, "seconds"), "seconds")
    await (queue.pause(seconds) if action == "pause" else queue.resume())
    back = f"jobs/{visit.form['job']}" if "job" in visit.form else "queues"
    return _done(visit, visit.url(back), f"{_ON_QUEUES[action]} the queue {queue.name!r}")


async def on_recurrence(visit: Visit) -> Response:
    action, recurrence_id = _action_of(visit, _ON_RECURRENCES), fields.required(visit.form, "id")
    if not await getattr(visit.bikesched.recurring(recurrence_id), action)():
        raise HTTPException(404, f"There is no recurring job {recurrence_id!r}.")
    return _done(visit, visit.url("recurring", visit.query), f"{_ON_RECURRENCES[action]} {recurrence_id!r}")


async def schedule_form(visit: Visit, problem: str | None = None) -> Response:
    names = sorted({name for node in await visit.bikesched.admin.nodes() for name in node.handlers})
    values = visit.form or visit.query
    return await visit.page("schedule", 400 if problem else 200, names=names, values=values, problem=problem)


async def schedule(visit: Visit) -> Response:
    form = visit.form
    try:
        name = fields.required(form, "name")
        handle = await visit.bikesched.schedule(
            name,
            fields.payload(form, payload_type_of(visit.bikesched, name)),
            at=fields.moment(form, "at"),
            priority=fields.whole_number(form, "priority"),
            queue=form.get("queue"),
            reference=form.get("reference"),
            idempotency_key=form.get("idempotency_key"),
            metadata={"scheduled_by": visit.user},
        )
    except InvalidArgument as error:
        return await schedule_form(visit, str(error))
    what = f"Scheduled {name!r}" if handle.created else "Scheduled nothing, as this job has that idempotency key"
    return _done(visit, visit.url(f"jobs/{handle.id}"), what)


async def publish_form(visit: Visit, problem: str | None = None) -> Response:
    values, example = visit.form or visit.query, None
    if visit.site.show_payloads and "name" in values:
        with suppress(InvalidArgument):  # the name may be the problem
            example = await _latest_payload(visit, values["name"])
    return await visit.page("publish", 400 if problem else 200, values=values, example=example, problem=problem)


async def _latest_payload(visit: Visit, name: str) -> str | None:
    latest = await visit.bikesched.admin.events(name=name, limit=1)
    return next((event.payload for event in latest if event.payload != "null"), None)


async def publish(visit: Visit) -> Response:
    form = visit.form
    try:
        name, key = fields.required(form, "name"), fields.required(form, "key")
        # A job that takes an event which it cannot read fails, and is undone.
        if not form.get("payload", "").strip() and await _latest_payload(visit, name):
            raise InvalidArgument(f"payload is missing, and the latest {name!r} had one. To mean none, write null")
        await visit.bikesched.publish(
            name,
            key,
            fields.payload(form),
            reference=form.get("reference"),
            idempotency_key=form.get("idempotency_key"),
        )
    except InvalidArgument as error:
        return await publish_form(visit, str(error))
    back = visit.url(f"jobs/{form['job']}") if "job" in form else visit.url("events", name=name, key=key)
    return _done(visit, back, f"Published {name!r} for the key {key!r}")
