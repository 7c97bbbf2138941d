"""The pages that only show."""

from __future__ import annotations

from starlette.exceptions import HTTPException
from starlette.responses import RedirectResponse, Response

from bikesched import InvalidArgument
from bikesched._base import arguments as check
from bikesched.web._charts import POINTS, SPANS, charts_of
from bikesched.web._fields import job_filter
from bikesched.web._timeline import Timeline
from bikesched.web._visit import Visit

PAGE = 50
RELATIVES = 10


async def overview(visit: Visit) -> Response:
    if (span := visit.query.get("span", "15m")) not in SPANS:
        raise InvalidArgument(f"span must be one of {', '.join(SPANS)}, not {span[:50]!r}")
    period = SPANS[span] / POINTS
    charts = charts_of(await visit.bikesched.admin.activity(period=period, points=POINTS), period)
    numbers = await visit.site.overviews.current()
    return await visit.page("overview", overview=numbers, charts=charts, spans=SPANS, span=span)


async def jobs(visit: Visit) -> Response:
    admin, query = visit.bikesched.admin, visit.query
    chosen = {name: value for name, value in query.items() if name != "after"}
    try:
        filters = job_filter(chosen)
        page = await admin.jobs(limit=PAGE, after=query.get("after"), **filters)
    except InvalidArgument as error:
        return await visit.page("jobs", 400, chosen=chosen, page=None, problem=str(error))
    suggestions: list[str] = []
    if list(query) == ["search"] and (search := filters["search"]):
        if len(page.items) == 1:
            return RedirectResponse(visit.url(f"jobs/{page.items[0].id}"), 303)
        if not page.items and await _is_job_name(visit, search):
            return RedirectResponse(visit.url("jobs", name=search), 303)
        if not page.items:
            suggestions = await admin.suggest(search)
    return await visit.page("jobs", chosen=chosen, page=page, suggestions=suggestions)


async def _is_job_name(visit: Visit, text: str) -> bool:
    try:
        return bool((await visit.bikesched.admin.jobs(name=text, limit=1)).items)
    except InvalidArgument:
        return False


async def job(visit: Visit) -> Response:
    admin, job_id = visit.bikesched.admin, check.job_id_of(visit.request.path_params["id"], "the job's id")
    detail = await admin.job(job_id, values=visit.site.show_payloads)
    history = await admin.history(job_id)
    parents = (await admin.jobs(id=detail.info.parent_id)).items if detail.info.parent_id else []
    children = (await admin.jobs(parent=job_id, limit=RELATIVES)).items if detail.children else []
    timeline = Timeline.of(detail, history)
    return visit.render(
        "job", 200, detail.as_of, detail=detail, history=history, parents=parents, children=children, timeline=timeline
    )


async def failures(visit: Visit) -> Response:
    return await visit.page("failures", groups=await visit.bikesched.admin.failures())


async def events(visit: Visit) -> Response:
    name, key, reference, after = map(visit.query.get, ("name", "key", "reference", "after"))
    page = await visit.bikesched.admin.events(
        name=name, key=key, reference=reference, after=after, limit=PAGE, values=visit.site.show_payloads
    )
    return await visit.page("events", page=page)


async def queues(visit: Visit) -> Response:
    return await visit.page("queues", queues=await visit.bikesched.admin.queues())


async def recurring(visit: Visit) -> Response:
    found = await visit.bikesched.admin.recurring(limit=PAGE + 1, after=visit.query.get("after"))
    return await visit.page("recurring", recurrences=found[:PAGE], next=found[-2].id if len(found) > PAGE else None)


async def nodes(visit: Visit) -> Response:
    return await visit.page("nodes", nodes=await visit.bikesched.admin.nodes())


async def not_found(visit: Visit) -> Response:
    raise HTTPException(404, "There is no such page.")
