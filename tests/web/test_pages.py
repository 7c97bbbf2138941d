import html
import re
from datetime import UTC, datetime

import httpx
import pytest
from pydantic import BaseModel
from starlette.routing import Mount, Router

from bikesched import Cron, PermanentError, Retry
from bikesched.web import _overview, _pages, admin_app
from tests.admin.filling import fill
from tests.support.nodes import reaches
from tests.web.conftest import anybody, links, text_of

MARKUP = '<i x="1">\'&'


class Order(BaseModel):
    placed: datetime


def rows(response):
    return re.findall(r'<tr data-key="(.*?)"', response.text)


@pytest.mark.parametrize(("prefix", "show_payloads"), [("", False), ("/a b/jobs", True)])
async def test_every_link_works_and_no_page_shows_markup_or_hidden_values(node, connect, prefix, show_payloads):
    @node.handler(MARKUP, queue=MARKUP)
    async def marked(job):
        await job.step(MARKUP, lambda: "secret" + MARKUP)
        if job.payload == "fail":
            raise PermanentError(MARKUP)
        await job.spawn("child", MARKUP, "fail", detach=True)
        await job.wait_for_event("wait", MARKUP, MARKUP + "2")

    handle = await node.schedule(MARKUP, "secret" + MARKUP, reference=MARKUP, metadata={"secret": MARKUP})
    await reaches(handle, "waiting")
    await reaches(node.job((await node.admin.jobs(parent=handle.id)).items[0].id), "failed")
    await node.publish(MARKUP, MARKUP, "secret" + MARKUP, reference=MARKUP)
    await node.recurring(MARKUP).set(MARKUP, Cron("0 3 1 1 *"), "secret")
    await node.queue(MARKUP).pause(actor=MARKUP, reason=MARKUP)

    client = connect(prefix=prefix, show_payloads=show_payloads)
    root = client.base_url.raw_path.decode()
    to_visit, kinds, shown = [root], set(), False
    while to_visit:
        response = await client.get(f"http://ui.test{(link := to_visit.pop())}")
        assert (response.status_code, link.startswith(root)) == (200, True), link
        if "html" in response.headers["content-type"]:
            assert "<i x" not in response.text, link
            shown = shown or "secret" in response.text
            for found in links(response):
                if (kind := (found.partition("?")[0], "?" in found)) not in kinds:
                    kinds.add(kind)
                    to_visit.append(found)
    assert len(kinds) > 20
    assert shown == show_payloads


async def test_an_error_does_not_give_away_a_hidden_payload(node, db, connect):
    await db.execute("CREATE TABLE cards (number text UNIQUE, cents integer CHECK (cents > 0))")

    @node.handler("charge", retry=Retry(attempts=1))
    async def charge(job):
        card, cents = job.payload
        if cents == 0:
            Order.model_validate({"placed": card})
        if cents == 2:
            await db.execute("SELECT $1::text::uuid", card)
        await db.execute("INSERT INTO cards VALUES ($1, $2), ($1, $2)", card, cents)

    pages = ["jobs", "failures", "name?name=charge", "confirm/retry?name=charge", "confirm/delete"]
    for cents in (0, -1, 1, 2, "secret-card"):
        handle = await node.schedule(charge, ["secret-card\n\nsecret-card", cents])
        pages.append(f"jobs/{(await reaches(handle, 'failed')).id}")
    for path in pages:
        assert "secret-card" not in (await connect().get(path)).text
        assert "secret-card" in (await connect(show_payloads=True).get(path)).text
    await connect().confirm("confirm/delete?error=secret-card")
    assert "secret-card" not in (await connect().get("audit")).raise_for_status().text


async def test_pages_and_links_are_right_wherever_the_ui_is_mounted(node):
    ui = admin_app(node, auth=anybody)

    async def behind_a_proxy(scope, receive, send):
        await Router([Mount("/jobs", ui)])(scope | {"root_path": "/shop"}, receive, send)

    async def cuts_the_path(scope, receive, send):
        await ui(scope | {"path": scope["path"].removeprefix("/jobs") + "/"}, receive, send)

    for app, asked, shown in [(ui, "", ""), (behind_a_proxy, "/jobs", "/shop/jobs"), (cuts_the_path, "/jobs", "/jobs")]:
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=f"http://ui.test{asked}")
        for path in ("/", "/jobs", "/jobs/"):
            assert f"{shown}/nodes" in links((await client.get(path)).raise_for_status())
        assert "content-security-policy" in (await client.get("/static/icon.svg")).raise_for_status().headers


async def test_search_finds_a_job_as_people_write_it(node, client):
    handle = await node.schedule("order", reference="order-4711", idempotency_key="key-1")
    short_id = re.search(r"<code[^>]*>(.*?)</code>", (await client.get("jobs")).text)[1]
    for text in (" order-4711 ", "key-1", str(handle.id), short_id):
        assert (await client.get("jobs", params={"search": text})).url.path == f"/ops/jobs/{handle.id}"
    for text in ("#4711", "order 4711", "der-47"):
        assert f"/ops/jobs/{handle.id}" in links(
            await client.get("jobs", params={"search": text, "state": "scheduled"})
        )
    assert (await client.get("jobs?search=order")).url == "http://ui.test/ops/name?name=order"
    assert "Nothing to do" in (await client.get("confirm/cancel?search=absent")).text
    assert "Cancelled 1 job." in (await client.confirm("confirm/cancel?search=%234711")).text


async def test_the_list_pages_both_ways_and_keeps_its_filter(client, db):
    await fill(db, "failed", 110)
    await fill(db, "succeeded", 5)
    first = await client.get("jobs?state=failed%20&name=&created_after=2001-01-01T00:00")
    second = await client.follow(first, "Older")
    third = await client.follow(second, "Older")
    assert [page.text.count("KeyError") for page in (first, second, third)] == [50, 50, 10]
    assert "badge succeeded" not in third.text
    assert rows(await client.follow(third, "← Newer")) == rows(second)
    assert "Newer" not in (await client.follow(second, "← Newer")).text


async def test_recurrences_page_both_ways(node, client, monkeypatch):
    monkeypatch.setattr(_pages, "PAGE_SIZE", 2)
    for name in "abcde":
        await node.recurring(name).set("report", Cron("0 3 1 1 *"))
    last = await client.follow(await client.follow(await client.get("recurring"), "Next"), "Next")
    assert (rows(last), 'rel="next"' in last.text) == (["e"], False)
    assert rows(await client.follow(last, "← Previous")) == ["c", "d"]


async def test_a_step_that_keeps_failing_is_explained_and_can_be_run_now(node, client):
    answers = [ConnectionError("bank is down"), "paid"]

    def charge():
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    @node.handler("order")
    async def order(job):
        return await job.step("charge", charge, retry=Retry(delay=3600))

    handle = await node.schedule("order")
    await reaches(handle, "waiting")
    page = (await client.get(f"jobs/{handle.id}")).text
    assert all(
        text in page for text in ("has failed 1 time", "It has waited for", "bank is down", "raise answer", "Run now")
    )
    for path in ("jobs?error=bank", "name?name=order"):
        assert "charge: ConnectionError: bank is down" in text_of(await client.get(path))
    assert "<b>ada</b>" in (await client.submit(f"jobs/run_now?id={handle.id}")).text
    assert await handle.result(20) == "paid"
    timeline = text_of(await client.get(f"jobs/{handle.id}"))
    assert "2 tries" in timeline and "bank is down" in timeline
    assert (await client.confirm(f"confirm/delete?id={handle.id}")).url.path == "/ops/jobs"


@pytest.mark.parametrize("stored", ["[1.000000000000000001]", "[1e999]", '["\\ud800"]', "not JSON"])
async def test_a_payload_that_indenting_would_change_is_shown_as_it_is_stored(node, db, connect, stored):
    handle = await node.schedule("pay")
    await db.execute("UPDATE bikesched_jobs SET payload = $1", stored)
    assert stored in html.unescape((await connect(show_payloads=True).get(f"jobs/{handle.id}")).text)


async def test_a_job_that_is_never_due_has_a_page(node, client):
    handle = await node.schedule("mail", at=datetime.max.replace(tzinfo=UTC))
    assert "Run now" in (await client.get(f"jobs/{handle.id}")).text


async def test_queues_and_recurrences_are_paused_and_resumed(node, client):
    await node.recurring("a/b").set("report", Cron("0 3 1 1 *"))
    for action, paused in (("pause", True), ("resume", False)):
        await client.submit(f"queues/{action}", queue="a/b", duration="15m")
        await client.submit(f"recurring/{action}", id="a/b")
        assert ("a/b" in (await node.admin.attention()).paused_queues) == paused
        assert (await node.recurring("a/b").info()).paused == paused
    assert "an extra run" in (await client.submit("recurring/run_now", id="a/b")).text


async def test_a_large_overview_is_cached_until_an_operator_makes_a_change(node, client, monkeypatch):
    monkeypatch.setattr(_overview, "MANY_JOBS", 0)
    monkeypatch.setattr(_overview, "TTL_FACTOR", 10**6)
    await node.schedule("first")
    assert "first" in (await client.get("")).text
    await node.schedule("second")
    assert "<code>second" not in (await client.get("")).text
    await client.submit("queues/pause", queue="mail")
    assert "<code>second" in (await client.get("")).text


async def test_nodes_show_their_schema_version(node, client):
    [info] = await node.admin.nodes()
    assert f'data-label="Schema version">{info.schema_version}<' in (await client.get("nodes")).text


async def test_a_time_filter_may_be_a_duration_ago(node, client):
    handle = await node.schedule("mail")
    assert str(handle.id) in (await client.get("jobs?created_after=1h")).text
    assert str(handle.id) not in (await client.get("jobs?created_before=1h")).raise_for_status().text
