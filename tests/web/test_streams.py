import asyncio

from playwright.async_api import expect

from bikesched import current_step
from tests.steps.helpers import start
from tests.streams.reading import say
from tests.web.conftest import text_of


async def test_a_jobs_page_follows_its_streams_and_hides_them_with_the_payloads(node, page, client):
    go_on = asyncio.Queue()

    async def answer():
        if current_step().attempt == 1:
            await say("A false ", "start")
            await go_on.get()
            raise ConnectionError
        await say("<b>Hello</b>", ", ")
        await go_on.get()
        await say("world")

    async def handler(job):
        await job.step("answer", answer)

    handle = await start(node, handler)
    await page.goto(f"jobs/{handle.id}")
    text = page.get_by_role("region", name="Stream tokens").locator("pre")
    for expected in ("A false start", "<b>Hello</b>, ", "<b>Hello</b>, world"):
        await expect(text).to_have_text(expected, timeout=30_000)
        go_on.put_nowait(None)

    hidden = text_of(await client.get(f"jobs/{handle.id}"))
    assert "Stream tokens 3 items Hidden." in hidden
    assert "Hello" not in hidden
