"""An aiohttp app that takes a text, counts its words in a job, and reports to a webhook through a shared client.

BIKESCHED_DSN=postgresql://localhost/app python aiohttp_app.py      # set WEBHOOK_URL to have the counts posted there
curl -L localhost:8080/counts --data 'to be or not to be'
"""

import os
from collections import Counter

from aiohttp import ClientSession, web

from bikesched import Bikesched, Handlers, InvalidArgument, Job, JobFailed, JobNotFound, current_step

counting = Handlers()  # these could be in a module of their own


def count_words(text: str) -> dict[str, int]:
    return dict(Counter(text.lower().split()))


async def notify(client: ClientSession, url: str, counts: dict[str, int]) -> None:
    async with client.post(url, json=counts, headers={"Idempotency-Key": current_step().key}) as response:
        response.raise_for_status()


@counting.handler("count")
async def count(job: Job[str, ClientSession]) -> dict[str, int]:
    counts = await job.step("count", count_words, job.payload)  # a plain function, so it runs in a thread
    if url := os.environ.get("WEBHOOK_URL"):
        await job.step("notify", notify, job.resources, url, counts)
    return counts


bikesched = Bikesched(resources=ClientSession)
bikesched.include(counting)
routes = web.RouteTableDef()


@routes.post("/counts")
async def submit(request: web.Request) -> web.Response:
    handle = await bikesched.schedule(count, await request.text())
    raise web.HTTPSeeOther(f"/counts/{handle.id}")


@routes.get("/counts/{id}")
async def result(request: web.Request) -> web.Response:
    try:
        return web.json_response(await bikesched.job(request.match_info["id"], count).result(timeout=10))
    except TimeoutError:
        return web.Response(status=202, text="not done yet")
    except JobFailed:
        raise web.HTTPBadGateway(text="the job failed") from None
    except (JobNotFound, InvalidArgument):
        raise web.HTTPNotFound from None


def make_app() -> web.Application:
    app = web.Application()
    app.add_routes(routes)
    app.cleanup_ctx.append(bikesched.cleanup_ctx)
    return app


if __name__ == "__main__":
    web.run_app(make_app(), host="localhost")
