"""A mailbox's page, and the form that sends a message."""

from __future__ import annotations

from starlette.responses import Response

from bikesched import InvalidArgument, MailboxFull
from bikesched.web import _fields as fields
from bikesched.web._context import RequestContext

SHOWN = 50


async def mailboxes(context: RequestContext) -> Response:
    return await context.page("mailboxes", mailboxes=await context.bikesched.admin.mailboxes(limit=SHOWN))


async def mailbox(context: RequestContext) -> Response:
    name, key = fields.required(context.query, "name"), fields.required(context.query, "key")
    messages = await context.bikesched.admin.messages(name, key, limit=SHOWN + 1, values=context.site.show_payloads)
    return await context.page("mailbox", name=name, key=key, messages=messages[:SHOWN], more=len(messages) > SHOWN)


async def send_form(context: RequestContext, problem: str | None = None) -> Response:
    return await context.form_page("send", problem)


async def send(context: RequestContext) -> Response:
    form = context.form
    try:
        name, key = fields.required(form, "name").strip(), fields.required(form, "key").strip()
        # A job that takes a message which it cannot read fails, and is undone.
        if not fields.optional(form, "message"):
            raise InvalidArgument("message is missing. To mean none, write null")
        stored = await context.bikesched.admin.send(
            name,
            key,
            fields.json_value(form, "message"),
            actor=context.user,
            token=context.token,
            idempotency_key=fields.optional(form, "idempotency_key"),
        )
    except (InvalidArgument, MailboxFull) as error:
        return await send_form(context, str(error))
    if not stored.created:
        return await send_form(context, "Nothing was sent, as an earlier message has that idempotency key.")
    back = context.url(f"jobs/{form['job']}") if "job" in form else context.url("mailbox", name=name, key=key)
    return context.done(back, f"Sent a message to {name!r} for the key {key!r}")


async def discard(context: RequestContext) -> Response:
    name, key, message = (fields.required(context.form, field) for field in ("name", "key", "id"))
    discarded = await context.bikesched.admin.discard(name, key, id=message, actor=context.user)
    what = "Discarded the message" if discarded else "Discarded nothing, as that message is no longer unread"
    return context.done(context.url("mailbox", name=name, key=key), what)


async def redeliver(context: RequestContext) -> Response:
    name, key, message = (fields.required(context.form, field) for field in ("name", "key", "id"))
    redelivered = await context.bikesched.admin.redeliver(name, key, id=message, actor=context.user)
    what = "Redelivered the message" if redelivered else "Redelivered nothing, as that message is no longer in doubt"
    return context.done(context.url("mailbox", name=name, key=key), what)
