"""Changes made in a browser, while the world moves on and the network is slow."""

import asyncio

import pytest
from playwright.async_api import expect

from bikesched import Cron
from tests.support.waiting import until
from tests.web.conftest import handles


@pytest.mark.parametrize(("verb", "left"), [("Retry", "scheduled"), ("Delete", None)])
async def test_only_the_jobs_that_were_counted_change_also_without_javascript(node, site, serve, open_page, verb, left):
    counted, others = await node.schedule_many("mail", range(3)), await node.schedule_many("mail", range(4))
    await node.admin.cancel(id=[handle.id for handle in counted])
    page = await open_page(await serve(site()), java_script_enabled=False)
    await page.goto("/ops/jobs?state=cancelled")
    await page.get_by_role("link", name=f"{verb} all").click()
    button = page.get_by_role("button", name=f"{verb} 3 jobs")
    await expect(button).to_be_visible()
    await node.admin.cancel(id=[handle.id for handle in others])
    await button.click()
    await expect(page.get_by_role("status")).to_contain_text("ed 3 jobs.")
    states = {job.id: job.state for job in await node.admin.jobs()}
    assert [states.get(handle.id) for handle in (*counted, *others)] == [left] * 3 + ["cancelled"] * 4


class SlowAnswers:
    """Holds back the answer to a form until the browser has sent the form again."""

    def __init__(self, app):
        self._app = app
        self.forms = 0

    async def __call__(self, scope, receive, send):
        async def send_late(message):
            await until(lambda: self.forms % 2 == 0)
            await send(message)

        self.forms += scope["method"] == "POST"
        await self._app(scope, receive, send_late if scope["method"] == "POST" else send)


async def test_a_double_click_under_latency_acts_once(node, site, serve, open_page):
    async def double_click(label, notice):
        button, sent = page.get_by_role("button", name=label), slow.forms
        await button.scroll_into_view_if_needed()
        box = await button.bounding_box()
        await page.mouse.click(box["x"] + 5, box["y"] + 5)
        await until(lambda: slow.forms == sent + 1)
        await page.mouse.click(box["x"] + 5, box["y"] + 5)
        await until(lambda: slow.forms == sent + 2)
        await expect(page.get_by_role("status")).to_have_text(notice)

    delayed, *_ = await asyncio.gather(
        node.schedule("mail", delay=3600), node.publish("paid", 1), node.recurring("daily").set("x", Cron("0 3 1 1 *"))
    )
    page = await open_page(f"{await serve(slow := SlowAnswers(site()))}/ops/")

    await handles(node, "mail")
    await page.goto("schedule?name=mail")
    await double_click("Schedule", "Scheduled 'mail'.")
    assert len((await node.admin.jobs(name="mail")).items) == 2
    await page.goto("publish?name=paid&key=2")
    await double_click("Publish", "Published 'paid' for the key '2'.")
    assert len((await node.admin.events(key=2)).items) == 1
    await page.goto(f"jobs/{delayed.id}")
    await double_click("Run now", "Brought forward 1 job.")
    await page.goto(f"confirm/delete?id={delayed.id}")
    await double_click("Delete this job", "Deleted 1 job.")
    await page.goto("recurring")
    await double_click("Run now", "Asked for an extra run of 'daily'.")
    actions = [entry.action for entry in await node.admin.audit(actor="ada")]
    assert actions == ["run_now", "delete", "run_now", "publish", "schedule"]
