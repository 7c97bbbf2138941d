import html
import re
from datetime import datetime

import httpx
import pytest
from pydantic import BaseModel

from bikesched import Admin, Job
from bikesched.web import admin_app
from tests.web.conftest import Client, anybody, handles, text_of


class Order(BaseModel):
    placed: datetime


async def test_the_schedule_form_checks_the_payload_against_the_handler(node, client):
    async def order(job: Job[Order]) -> int:
        return job.payload.placed.year

    await handles(node, "order", order)
    refused = await client.submit("schedule", name="order", payload='{"placed": "soon"}')
    assert (refused.status_code, "soon" in refused.text) == (400, True)
    accepted = await client.submit("schedule", name="order", payload='\ufeff{"placed":\r\n"2030-01-01T00:00Z"}\r\n')
    assert await node.job(accepted.url.path.rpartition("/")[2]).result(20) == 2030


async def test_the_publish_form_takes_no_forgotten_payload_where_others_had_one(node, connect):
    await node.publish("paid", 1, "secret")
    client = connect()
    refused = await client.submit("publish", name="paid", key="2", payload=" ")
    assert (refused.status_code, "payload is missing" in refused.text, "secret" in refused.text) == (400, True, False)
    assert "secret" in (await connect(show_payloads=True).get("publish?name=paid")).text
    await client.submit("publish", name="paid", key="2", payload="null")
    await client.submit("publish", name="ping", key="2", anyway="No event named 'ping' is known.")
    assert [(event.name, event.payload) for event in await node.admin.events(key=2)] == [
        ("ping", "null"),
        ("paid", "null"),
    ]


async def test_a_number_that_a_float_would_round_is_refused_in_a_form(node, client):
    await node.publish("paid", 0)
    for payload in ('{"amount": 1.000000000000000001}', "1e9999999999999999999999", "1e-9999999999999999999999"):
        refused = await client.submit("publish", name="paid", key="1", payload=payload)
        assert (refused.status_code, "would be rounded" in refused.text) == (400, True)
    await client.submit("publish", name="paid", key="1", payload='{"amount": 0.10}')
    assert len(list(await node.admin.events(key=1))) == 1


async def test_an_unknown_name_or_queue_is_asked_about(node, client):
    await handles(node, "send-mail", queue="mail")
    await node.schedule("send-mail", queue="mail", delay=3600)
    asked = await client.confirm("schedule", name="send-mial", queue="male", payload='"hello"', delay="1h")
    assert "Did you mean 'send-mail'? No queue named 'male' is known." in text_of(asked)
    assert '"hello"' in text_of(asked)
    anyway = html.unescape(re.search(r'name="anyway" value="(.*?)"', asked.text)[1])
    assert (await client.agree(asked, name="send-mali", queue="male", anyway=anyway)).status_code == 400
    assert len((await node.admin.jobs()).items) == 1

    await client.agree(asked, name="send-mial", queue="male", anyway=anyway)
    await client.agree(asked, name=" send-mail ", queue="mail ", reference=" 7", delay="1h30m")
    trimmed, misspelt, _ = await node.admin.jobs()
    assert (misspelt.name, trimmed.name, trimmed.queue, trimmed.reference) == ("send-mial", "send-mail", "mail", "7")
    assert (trimmed.run_at - trimmed.created_at).total_seconds() == pytest.approx(5400, abs=30)


async def test_a_used_idempotency_key_publishes_nothing_and_says_so(node, client):
    await node.publish("paid", 1, idempotency_key="once")
    answer = await client.confirm("publish", name="paid", key="1", idempotency_key="once ")
    assert "Nothing was published" in answer.text
    assert len((await node.admin.events()).items) == 1


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        ("{\n'to': 1}", "line 2, column 1 (at 'to': 1}). Expecting property name enclosed in double quotes."),
        ("hello", "line 1, column 1 (at hello). Expecting a value, such as text in double quotes."),
        ('["a', 'line 1, column 2 (at "a). Unterminated string.'),
    ],
)
async def test_a_mistake_in_json_is_located(client, payload, message):
    assert message in text_of(await client.submit("schedule", name="mail", payload=payload))


async def test_a_form_keeps_its_text_through_any_error(node, connect, monkeypatch):
    async def nobody(request):
        return None

    async def broken(*arguments, **keywords):
        raise RuntimeError("a bug")

    async def send(client, **changes):
        form = {"name": "mail", "reference": "my-reference", "payload": '"my text"', **changes}
        response = await client.post("schedule", data={"csrf": client.cookies.get("bikesched_csrf", ""), **form})
        assert 'value="my-reference"' in response.text and form["payload"] in html.unescape(response.text)
        return response

    await handles(node, "mail")
    client = connect()
    expired = await send(client)
    assert expired.status_code == 403
    assert "Scheduled 'mail'" in text_of(await client.agree(expired, name="mail"))
    assert (await send(connect(auth=nobody))).status_code == 401
    assert (await send(client, priority="high")).status_code == 400
    assert (await send(client, payload="1" * 2**20)).status_code == 413
    monkeypatch.setattr(Admin, "schedule", broken)
    assert (await send(client)).status_code == 500
    await node.stop()
    assert (await send(client)).status_code == 503


async def test_a_name_that_the_application_uses_is_not_asked_about(producer):
    @producer.handler("declared")
    async def declared(job): ...

    client = Client(transport=httpx.ASGITransport(admin_app(producer, auth=anybody)), base_url="http://ui.test")
    await producer.schedule("report", queue="slow")
    await producer.admin.schedule("reprot", queue="slwo")
    for name, queue, status in (
        ("report", "slow", 303),
        ("declared", "", 303),
        ("reprot", "", 400),
        ("report", "slwo", 400),
    ):
        assert (await client.submit("schedule", name=name, queue=queue)).status_code == status, (name, queue)
