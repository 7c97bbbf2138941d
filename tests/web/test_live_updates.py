import re

from playwright.async_api import expect

from bikesched.web import admin_app
from tests.web.conftest import anybody


async def next_update(page):
    """Skip the pause before it."""
    await page.clock.fast_forward(30_000)


async def test_updates_go_on_around_the_focus_and_selected_text(node, page):
    await node.schedule("job", queue="mail", delay=3600)
    await page.clock.install()
    await page.goto("queues")
    await page.keyboard.press("Tab")
    pause = page.get_by_role("row", name="mail").get_by_role("link", name="Pause")
    await pause.focus()

    await node.schedule("job", queue="first", delay=3600)
    await next_update(page)
    await expect(page.locator("tbody .lead")).to_have_text(["first", "mail"])
    await expect(pause).to_be_focused()

    await page.get_by_role("link", name="mail").select_text()
    await node.admin.delete(queue="first")
    await next_update(page)
    await expect(page.locator("tbody .lead")).to_have_text(["mail"])
    assert await page.evaluate("getSelection().toString()") == "mail"


async def test_a_page_says_how_old_it_is_until_the_database_is_back(make_node, proxy, serve, open_page):
    node = make_node(proxy.dsn, work=False, statement_timeout=2)
    await node.start()
    page = await open_page(await serve(admin_app(node, auth=anybody)))
    await page.clock.install()
    await page.goto("/")
    proxy.cut()
    await next_update(page)
    await expect(page.locator("#stale")).to_have_text(re.compile(r"This page is \d+ s old. It cannot be updated: ."))
    await expect(page.locator("#stale")).to_be_in_viewport()
    proxy.restore()
    await next_update(page)
    await expect(page.locator("#stale")).to_be_hidden()
