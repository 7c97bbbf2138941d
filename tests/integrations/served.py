"""The applications that test_servers.py runs under real servers."""

import asyncio
import os
import sys
from contextlib import asynccontextmanager

from bikesched import Bikesched, Job

bikesched = Bikesched(shutdown_timeout=0.2)


def say(text):
    os.write(1, f"{text}\n".encode())  # one write, so that the lines of several workers do not mix


@bikesched.handler("double")
async def double(job: Job[int]) -> int:
    return job.payload * 2


@bikesched.handler("stuck")
async def stuck(job):
    say(f"stuck in attempt {job.attempt}")
    await asyncio.Event().wait()


def fastapi_app():
    from fastapi import FastAPI, Request

    @asynccontextmanager
    async def lifespan(app):
        async with bikesched.lifespan(app):
            say("app up")
            yield {"greeting": "hello"}
        say("app down")

    app = FastAPI(lifespan=lifespan)

    @app.get("/double")
    async def from_the_loop() -> int:
        return await (await bikesched.schedule(double, 2)).result(20)

    @app.get("/blocking")
    def from_a_thread(request: Request):
        return [request.state.greeting, bikesched.sync.schedule(double, 3).result(20)]

    return app


def run_aiohttp(port):
    from aiohttp import web

    async def own_context(app):
        say("app up")
        yield
        say("app down")

    async def from_the_loop(request):
        return web.json_response(await (await bikesched.schedule(double, 2)).result(20))

    app = web.Application()
    app.cleanup_ctx.extend([bikesched.cleanup_ctx, own_context])
    app.router.add_get("/double", from_the_loop)
    web.run_app(app, host="127.0.0.1", port=port)


if __name__ == "__main__":
    run_aiohttp(int(sys.argv[1]))
