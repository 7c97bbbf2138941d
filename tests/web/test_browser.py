from playwright.async_api import expect

from bikesched import Cron, PermanentError
from tests.support.nodes import reaches


async def test_on_call_finds_order_4711_sees_why_it_is_stuck_and_mends_it_by_keyboard(node, db, page):
    @node.handler("order")
    async def order(job):
        payment = await job.wait_for_event("await-payment", "paid", "pi_1", timeout=86400)
        await job.wait_for_event("await-parcel", "shipped", 4711)
        return payment

    await node.publish("paid", "pi_1")
    await db.execute("UPDATE bikesched_events SET published_at = now() - interval '1 hour'")
    handle = await node.schedule("order", reference=4711)
    await reaches(handle, "waiting")

    await page.keyboard.type("/4711\n")
    standing = page.get_by_role("region", name="Where it stands")
    await expect(standing).to_contain_text("It waits for the event paid with the key pi_1")
    await expect(standing).to_contain_text("That was too early")
    await page.get_by_role("link", name="Publish paid").press("Enter")
    await page.get_by_label("Payload").fill('{"amount": 5}')
    await page.get_by_role("button", name="Publish").press("Enter")
    await expect(standing).to_contain_text("It waits for the event shipped")

    await node.publish("shipped", 4711)
    await expect(standing).to_contain_text("It succeeded")  # with no reload
    assert await handle.result(20) == {"amount": 5}


async def test_every_page_fits_a_phone_and_follows_the_colour_scheme(node, page):
    name = "a-name-" + "x" * 150

    @node.handler(name)
    async def fail(job):
        await job.step(name, lambda: name)
        raise PermanentError(name)

    handle = await node.schedule(name, name, reference=name, queue=name)
    await reaches(handle, "failed")
    await node.publish(name, name, name)
    await node.recurring(name).set(name, Cron("0 3 1 1 *"))
    await node.queue(name).pause()
    await page.set_viewport_size({"width": 360, "height": 700})
    sections = ("", "jobs", "failures", "events", "queues", "recurring", "nodes", "audit", "names")
    forms = ("schedule", "publish", "queues/pause", f"confirm/retry?name={name}")
    job = f"jobs/{handle.id}"
    for path in (*sections, *forms, f"name?name={name}", job, f"{job}/retry", f"{job}/resolve?step={name}"):
        assert (await page.goto(f"./{path}")).ok, path
        assert await page.evaluate("document.documentElement.scrollWidth") <= 360, path
    for scheme, background in (("light", "rgb(245, 246, 248)"), ("dark", "rgb(14, 17, 22)")):
        await page.emulate_media(color_scheme=scheme)
        await expect(page.locator("body")).to_have_css("background-color", background)
