"""The forms that schedule a job and publish an event."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from difflib import get_close_matches

from starlette.responses import Response

from bikesched import InvalidArgument
from bikesched._app.internal import has_handler, payload_type_of
from bikesched.web import _fields as fields
from bikesched.web._context import RequestContext


async def schedule_form(context: RequestContext, problem: str | None = None, doubt: str | None = None) -> Response:
    return await context.form_page(
        "schedule", problem or doubt, doubt=doubt, known=await context.bikesched.admin.known()
    )


async def schedule(context: RequestContext) -> Response:
    admin, form = context.bikesched.admin, context.form
    try:
        name, queue = fields.required(form, "name").strip(), fields.optional(form, "queue")
        payload = fields.json_value(form, "payload", payload_type_of(context.bikesched, name))
        delay, at = fields.duration(form, "delay"), fields.moment(form, "at", past=False)
        priority = fields.whole_number(form, "priority")
        known = await admin.known()
        about_name = "" if has_handler(context.bikesched, name) else _doubt("job", name, known.names)
        doubt = f"{about_name} {_doubt('queue', queue, known.queues)}".strip()
        if doubt and doubt != form.get("anyway"):
            return await schedule_form(context, doubt=doubt)
        stored = await admin.schedule(
            name,
            payload,
            actor=context.user,
            token=context.token,
            delay=delay,
            at=at,
            priority=priority,
            queue=queue,
            reference=fields.optional(form, "reference"),
            idempotency_key=fields.optional(form, "idempotency_key"),
            metadata={"scheduled_by": context.user},
        )
    except InvalidArgument as error:
        return await schedule_form(context, str(error))
    what = f"Scheduled {name!r}" if stored.created else "Scheduled nothing, as this job has that idempotency key"
    return context.done(context.url(f"jobs/{stored.id}"), what)


async def publish_form(context: RequestContext, problem: str | None = None, doubt: str | None = None) -> Response:
    example, known = None, await context.bikesched.admin.known()
    if context.site.show_payloads and (name := fields.optional(context.form or context.query, "name")):
        with suppress(InvalidArgument):  # the name may be the problem
            example = await _latest_payload(context, name)
    return await context.form_page("publish", problem or doubt, doubt=doubt, known=known, example=example)


async def publish(context: RequestContext) -> Response:
    admin, form = context.bikesched.admin, context.form
    try:
        name, key = fields.required(form, "name").strip(), fields.required(form, "key").strip()
        payload = fields.json_value(form, "payload")
        # A job that takes an event which it cannot read fails, and is undone.
        if not fields.optional(form, "payload") and await _latest_payload(context, name):
            raise InvalidArgument(f"payload is missing, and the latest {name!r} had one. To mean none, write null")
        # The link on a job's page gives the name that the job waits for, which may never have been published.
        doubt = "" if "job" in form else _doubt("event", name, (await admin.known()).events)
        if doubt and doubt != form.get("anyway"):
            return await publish_form(context, doubt=doubt)
        stored = await admin.publish(
            name,
            key,
            payload,
            actor=context.user,
            token=context.token,
            reference=fields.optional(form, "reference"),
            idempotency_key=fields.optional(form, "idempotency_key"),
        )
    except InvalidArgument as error:
        return await publish_form(context, str(error))
    if not stored.created:
        return await publish_form(context, "Nothing was published, as an earlier event has that idempotency key.")
    back = context.url(f"jobs/{form['job']}") if "job" in form else context.url("events", name=name, key=key)
    return context.done(back, f"Published {name!r} for the key {key!r}")


async def _latest_payload(context: RequestContext, name: str) -> str | None:
    latest = await context.bikesched.admin.events(name=name, limit=1)
    return next((event.payload for event in latest if event.payload != "null"), None)


def _doubt(kind: str, name: str | None, known: Sequence[str]) -> str:
    """A question about a name that may be misspelt. The "anyway" button sends it back, and so answers only this one."""
    if name is None or name in known:
        return ""
    hints = "".join(f" Did you mean {match!r}?" for match in get_close_matches(name, known, n=1))
    return f"No {kind} named {name!r} is known.{hints}"
