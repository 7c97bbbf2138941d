"""The read-only pages."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import RedirectResponse, Response

from bikesched import InvalidArgument, JobInfo, Page
from bikesched._app.internal import ACTS_ON, short_id
from bikesched.web import _fields as fields
from bikesched.web._charts import Charts
from bikesched.web._context import RequestContext
from bikesched.web._overview import RANKINGS
from bikesched.web._streams import RECENT_ITEMS, passages
from bikesched.web._timeline import Timeline

PAGE_SIZE = 50
EXCERPT_SIZE = 10  # the rows of a list that is part of another page


async def overview(context: RequestContext) -> Response:
    rank = fields.one_of(context.query, "rank", RANKINGS)
    charts = await Charts.read(context.bikesched.admin, context.query)
    numbers = await context.site.overview_cache.current()
    return await context.page("overview", overview=numbers, charts=charts, rank=rank, names=numbers.ranked(rank))


async def names(context: RequestContext) -> Response:
    rank = fields.one_of(context.query, "rank", RANKINGS)
    return await context.page("names", rank=rank, names=(await context.site.overview_cache.current()).ranked(rank))


async def name(context: RequestContext) -> Response:
    admin, name = context.bikesched.admin, fields.required(context.query, "name")
    return await context.page(
        "name",
        name=name,
        counts=await admin.counts(name=name),
        names=await admin.statistics(name=name),
        charts=await Charts.read(admin, context.query, name),
        largest_groups=await admin.groups(name=name),
        held=await admin.held(name=name, limit=EXCERPT_SIZE),
        groups=(await admin.failures(name=name))[:EXCERPT_SIZE],
        # Errors are matched as "Type: message", so a colon finds them all.
        retrying=(await admin.jobs(name=name, state=ACTS_ON["cancel"], error=":", limit=EXCERPT_SIZE)).items,
        jobs=(await admin.jobs(name=name, limit=EXCERPT_SIZE)).items,
    )


async def jobs(context: RequestContext) -> Response:
    admin = context.bikesched.admin
    chosen = {name: value for name, value in context.query.items() if name not in ("after", "before")}
    try:
        filters = fields.job_filter(chosen)
        if text := filters.pop("search", None):
            page = Page(await admin.search(text, limit=PAGE_SIZE, **filters), None, None)
        else:
            page = await admin.jobs(**_paging(context), **filters)
    except InvalidArgument as error:
        return await context.page("jobs", 400, chosen=chosen, page=None, problem=str(error))
    if text and not filters and (address := await _meant_by(context, text, page.items)):
        return RedirectResponse(address, 303)
    return await context.page("jobs", chosen=chosen, page=page, page_size=PAGE_SIZE)


async def _meant_by(context: RequestContext, text: str, found: list[JobInfo]) -> str | None:
    """The page of the one job, or else of the job name, that a search gives exactly."""
    exact = [job for job in found if text in (str(job.id), short_id(job.id), job.reference, job.idempotency_key)]
    if len(exact) == 1:
        return context.url(f"jobs/{exact[0].id}")
    with suppress(InvalidArgument):  # the text may be too long for a name
        if not exact and (await context.bikesched.admin.jobs(name=text, limit=1)).items:
            return context.url("name", name=text)
    return None


def _paging(context: RequestContext) -> dict[str, Any]:
    return {"limit": PAGE_SIZE, "after": context.query.get("after"), "before": context.query.get("before")}


async def job(context: RequestContext) -> Response:
    admin, job_id = context.bikesched.admin, context.job_id
    detail = await admin.job(job_id, values=context.site.show_payloads)
    history = await admin.history(job_id)
    parents = (await admin.jobs(id=detail.info.parent_id)).items if detail.info.parent_id else []
    children = (await admin.jobs(parent=job_id, limit=EXCERPT_SIZE)).items if detail.children else []
    timeline = Timeline.of(detail, history, await admin.attempts(job_id))
    found = await admin.streams(job_id, recent=RECENT_ITEMS if context.site.show_payloads else 0)
    streams = [(stream, passages(stream)) for stream in found]
    return context.render(
        "job",
        200,
        detail.as_of,
        detail=detail,
        history=history,
        parents=parents,
        children=children,
        timeline=timeline,
        streams=streams,
    )


async def failures(context: RequestContext) -> Response:
    return await context.page("failures", groups=await context.bikesched.admin.failures(name=context.query.get("name")))


async def events(context: RequestContext) -> Response:
    name, key, reference = map(context.query.get, ("name", "key", "reference"))
    page = await context.bikesched.admin.events(
        name=name, key=key, reference=reference, values=context.site.show_payloads, **_paging(context)
    )
    return await context.page("events", page=page)


async def audit(context: RequestContext) -> Response:
    filters: dict[str, Any] = {name: context.query.get(name) for name in ("kind", "subject", "actor", "job")}
    return await context.page("audit", page=await context.bikesched.admin.audit(**filters, **_paging(context)))


async def queues(context: RequestContext) -> Response:
    admin = context.bikesched.admin
    found, limits = await admin.queues(), await admin.limits()
    return await context.page("queues", queues=found, limits=limits, largest_groups=await admin.groups())


async def recurring(context: RequestContext) -> Response:
    admin = context.bikesched.admin
    found = await admin.recurring(**_paging(context))
    later = found[-1].id if found and await admin.recurring(limit=1, after=found[-1].id) else None
    earlier = found[0].id if found and await admin.recurring(limit=1, before=found[0].id) else None
    return await context.page("recurring", page=Page(found, later, earlier))


async def nodes(context: RequestContext) -> Response:
    return await context.page("nodes", nodes=await context.bikesched.admin.nodes())


async def not_found(context: RequestContext) -> Response:
    raise HTTPException(404, "There is no such page.")
