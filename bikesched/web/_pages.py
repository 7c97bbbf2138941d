"""The read-only pages."""

from __future__ import annotations

from starlette.exceptions import HTTPException
from starlette.responses import RedirectResponse, Response

from bikesched import InvalidArgument
from bikesched._base import arguments as check
from bikesched.web._charts import POINTS, SPANS, charts_of
from bikesched.web._context import RequestContext
from bikesched.web._fields import job_filter
from bikesched.web._timeline import Timeline

PAGE_SIZE = 50
CHILDREN_SHOWN = 10


async def overview(context: RequestContext) -> Response:
    if (span := context.query.get("span", "15m")) not in SPANS:
        raise InvalidArgument(f"span must be one of {', '.join(SPANS)}, not {span[:50]!r}")
    period = SPANS[span] / POINTS
    charts = charts_of(await context.bikesched.admin.activity(period=period, points=POINTS), period)
    numbers = await context.site.overview_cache.current()
    return await context.page("overview", overview=numbers, charts=charts, spans=SPANS, span=span)


async def jobs(context: RequestContext) -> Response:
    admin, query = context.bikesched.admin, context.query
    chosen = {name: value for name, value in query.items() if name != "after"}
    try:
        filters = job_filter(chosen)
        page = await admin.jobs(limit=PAGE_SIZE, after=query.get("after"), **filters)
    except InvalidArgument as error:
        return await context.page("jobs", 400, chosen=chosen, page=None, problem=str(error))
    suggestions: list[str] = []
    if list(query) == ["search"] and (search := filters["search"]):
        if len(page.items) == 1:
            return RedirectResponse(context.url(f"jobs/{page.items[0].id}"), 303)
        if not page.items and await _is_job_name(context, search):
            return RedirectResponse(context.url("jobs", name=search), 303)
        if not page.items:
            suggestions = await admin.suggest(search)
    return await context.page("jobs", chosen=chosen, page=page, suggestions=suggestions)


async def _is_job_name(context: RequestContext, text: str) -> bool:
    try:
        return bool((await context.bikesched.admin.jobs(name=text, limit=1)).items)
    except InvalidArgument:
        return False


async def job(context: RequestContext) -> Response:
    admin, job_id = context.bikesched.admin, check.job_id_of(context.request.path_params["id"], "the job's id")
    detail = await admin.job(job_id, values=context.site.show_payloads)
    history = await admin.history(job_id)
    parents = (await admin.jobs(id=detail.info.parent_id)).items if detail.info.parent_id else []
    children = (await admin.jobs(parent=job_id, limit=CHILDREN_SHOWN)).items if detail.children else []
    timeline = Timeline.of(detail, history)
    return context.render(
        "job", 200, detail.as_of, detail=detail, history=history, parents=parents, children=children, timeline=timeline
    )


async def failures(context: RequestContext) -> Response:
    return await context.page("failures", groups=await context.bikesched.admin.failures())


async def events(context: RequestContext) -> Response:
    name, key, reference, after = map(context.query.get, ("name", "key", "reference", "after"))
    page = await context.bikesched.admin.events(
        name=name, key=key, reference=reference, after=after, limit=PAGE_SIZE, values=context.site.show_payloads
    )
    return await context.page("events", page=page)


async def queues(context: RequestContext) -> Response:
    return await context.page("queues", queues=await context.bikesched.admin.queues())


async def recurring(context: RequestContext) -> Response:
    found = await context.bikesched.admin.recurring(limit=PAGE_SIZE + 1, after=context.query.get("after"))
    return await context.page(
        "recurring", recurrences=found[:PAGE_SIZE], next=found[-2].id if len(found) > PAGE_SIZE else None
    )


async def nodes(context: RequestContext) -> Response:
    return await context.page("nodes", nodes=await context.bikesched.admin.nodes())


async def not_found(context: RequestContext) -> Response:
    raise HTTPException(404, "There is no such page.")
