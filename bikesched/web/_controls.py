"""Pausing and resuming queues and recurrences."""

from __future__ import annotations

from starlette.exceptions import HTTPException
from starlette.responses import Response

from bikesched import InvalidArgument
from bikesched.web import _fields as fields
from bikesched.web._context import RequestContext

_ON_RECURRENCES = {"pause": "Paused", "resume": "Resumed", "run_now": "Asked for an extra run of"}


async def pause_form(context: RequestContext, problem: str | None = None) -> Response:
    return await context.form_page("pause", problem)


async def pause_queue(context: RequestContext) -> Response:
    form = context.form
    try:
        queue = context.bikesched.queue(fields.required(form, "queue"))
        length, end = fields.duration(form, "duration"), fields.moment(form, "until", past=False)
        if length is not None and end is not None:
            raise InvalidArgument("give a duration or a time, not both")
        if end is not None and end <= await context.bikesched.admin.now():
            raise InvalidArgument("until must be in the future. Times are in UTC")
        await queue.pause(end or length, actor=context.user, reason=form.get("reason"), token=context.token)
    except InvalidArgument as error:
        return await pause_form(context, str(error))
    return context.done(context.url("queues"), f"Paused the queue {queue.name!r}")


async def resume_queue(context: RequestContext) -> Response:
    queue = context.bikesched.queue(fields.required(context.form, "queue"))
    await queue.resume(actor=context.user, token=context.token)
    back = f"jobs/{context.form['job']}" if "job" in context.form else "queues"
    return context.done(context.url(back), f"Resumed the queue {queue.name!r}")


async def on_recurrence(context: RequestContext) -> Response:
    action, recurrence_id = context.action(_ON_RECURRENCES), fields.required(context.form, "id")
    if not await getattr(context.bikesched.recurring(recurrence_id), action)(actor=context.user, token=context.token):
        raise HTTPException(404, f"There is no recurring job {recurrence_id!r}.")
    return context.done(context.url("recurring", context.query), f"{_ON_RECURRENCES[action]} {recurrence_id!r}")
