"""Each way of signing in, and a proxy, as a browser meets them."""

import httpx
from playwright.async_api import expect
from starlette.requests import Request
from starlette.responses import Response

from bikesched.web import Access, BasicAuth, TokenAuth, admin_app
from tests.web.conftest import handles


async def pauses_a_queue(page, node, user):
    """From the page of queues: a link, a form, a redirect, its cookies, and a live update."""
    await page.get_by_role("link", name="Pause").click()
    await page.clock.install()
    await page.get_by_role("button", name="Pause").click()
    await expect(page.get_by_role("status")).to_have_text("Paused the queue 'mail'.")
    await expect(page.locator("tbody")).to_contain_text(f"by {user}")
    await page.wait_for_load_state()
    await node.queue("mail").resume()
    await page.clock.fast_forward(30_000)
    await expect(page.locator("tbody")).not_to_contain_text("paused")


async def test_basic_auth(node, site, serve, open_page):
    await node.schedule("job", queue="mail")
    address = await serve(site(BasicAuth("ops", "secret")))
    stranger = await open_page(address, http_credentials={"username": "ops", "password": "wrong"})
    assert (await stranger.goto("/ops/queues")).status == 401
    page = await open_page(address, http_credentials={"username": "ops", "password": "secret"})
    await page.goto("/ops/queues")
    await pauses_a_queue(page, node, "ops")


async def test_an_auth_function_whose_session_ends_while_a_form_is_open(node, site, serve, open_page):
    sessions = {"s1": Access("grace", operate=True)}

    async def staff(request):
        return sessions.get(request.cookies.get("session"))

    await node.schedule("job", queue="mail")
    page = await open_page(address := await serve(site(staff)))
    assert (await page.goto("/ops/queues")).status == 401
    await page.context.add_cookies([{"name": "session", "value": "s1", "url": address}])
    await page.reload()
    await pauses_a_queue(page, node, "grace")

    await handles(node, "job")
    await page.goto("/ops/schedule?name=job")
    await page.get_by_label("Payload").fill('{\n  "to": "ada"\n}')
    access = sessions.pop("s1")
    await page.get_by_role("button", name="Schedule").click()
    await expect(page.get_by_role("heading", name="Not signed in")).to_be_visible()
    await expect(page.get_by_label("Payload")).to_have_value('{\n  "to": "ada"\n}')
    sessions["s1"] = access
    await page.get_by_role("button", name="Try again").click()
    await expect(page.get_by_role("status")).to_have_text("Scheduled 'job'.")


async def test_a_token_link_through_a_proxy_that_strips_a_prefix(node, serve, open_page):
    auth = TokenAuth("ada")
    upstream = await serve(admin_app(node, auth=auth), root_path="/tools/jobs")

    async def proxy(scope, receive, send):
        request, response = Request(scope, receive), Response(status_code=404)
        if request.url.path.startswith("/tools/jobs/"):
            address = f"{upstream}{request.url.path.removeprefix('/tools/jobs')}?{request.url.query}"
            headers = [(name, value) for name, value in request.headers.raw if name != b"host"]
            sent = httpx.Request(request.method, address, headers=headers, content=await request.body())
            answer = await client.send(sent)
            response = Response(answer.content, answer.status_code)
            response.raw_headers = answer.headers.raw
        await response(scope, receive, send)

    await node.schedule("job", queue="mail")
    async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
        page = await open_page(address := await serve(proxy))
        await page.goto(f"/tools/jobs/queues?token={auth.token}")
        assert page.url == f"{address}/tools/jobs/queues"
        await expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")
        await pauses_a_queue(page, node, "ada")
        await page.close()
