"""Real browsers, and servers for them to visit. One Chromium serves all tests of a process."""

import asyncio
import os
import shutil
import subprocess
from contextlib import AsyncExitStack, contextmanager, nullcontext

import pytest
import uvicorn
from playwright.async_api import async_playwright, expect

from bikesched.web import TokenAuth
from tests.support.waiting import until
from tests.web.marionette import PREFERENCES, Marionette

OFFLINE = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

expect.set_options(timeout=40_000)


@contextmanager
def running(names, *arguments):
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None and os.environ.get("CI") != "true":
        pytest.skip(f"needs {names[0]} on PATH")
    assert program, f"{names[0]} is not on PATH"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([program, "--headless", *arguments], **quiet) as process:
        try:
            yield
        finally:
            process.kill()


async def port_in(file):
    """A browser writes the port that it chose to a file in its profile."""
    return int((await until(lambda: file.exists() and file.read_text().split(), timeout=90))[0])


@pytest.fixture(scope="session")
def chromium(tmp_path_factory):
    profile = tmp_path_factory.mktemp("chromium")
    options = ["--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--remote-debugging-port=0", *OFFLINE]
    with running(("chromium", "chromium-browser"), f"--user-data-dir={profile}", *options, "about:blank"):
        yield profile / "DevToolsActivePort"


@pytest.fixture
async def browser(chromium):
    async with async_playwright() as playwright:
        yield await playwright.chromium.connect_over_cdp(f"http://127.0.0.1:{await port_in(chromium)}")


@pytest.fixture
async def firefox(tmp_path):
    (tmp_path / "user.js").write_text(PREFERENCES)
    with running(("firefox-esr", "firefox"), "--marionette", "--no-remote", "--profile", tmp_path):
        async with Marionette.connect(await port_in(tmp_path / "MarionetteActivePort")) as session:
            yield session


@pytest.fixture
async def serve():
    """Serves an ASGI app on a free port, and returns its address."""
    async with AsyncExitStack() as stack:

        async def start(app, **options):
            config = uvicorn.Config(app, port=0, log_config=None, ws="none", lifespan="off", **options)
            config.timeout_graceful_shutdown = 1
            server = uvicorn.Server(config)
            server.capture_signals = nullcontext
            stack.push_async_callback(asyncio.wait, [asyncio.create_task(server.serve())])
            stack.callback(setattr, server, "should_exit", True)
            await until(lambda: server.started)
            return f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"

        yield start


@pytest.fixture
async def open_page(serve, browser):
    """Opens a page with cookies of its own. A script's error, or a breach of the CSP, fails the test."""
    complaints = []

    def note(message):
        if not message.text.startswith("Failed to load resource"):  # an error page, which tests look at themselves
            complaints.append(message.text)

    async with AsyncExitStack() as stack:

        async def open_at(base_url, **options):
            context = await stack.enter_async_context(await browser.new_context(base_url=base_url, **options))
            page = await context.new_page()
            page.on("console", note)
            page.on("pageerror", complaints.append)
            return page

        yield open_at
    assert complaints == []


@pytest.fixture
async def page(site, serve, open_page):
    """Signed in to the UI, at the overview."""
    auth = TokenAuth("ada")
    page = await open_page(f"{await serve(site(auth, show_payloads=True))}/ops/")
    await page.goto(f"?token={auth.token}")
    return page
