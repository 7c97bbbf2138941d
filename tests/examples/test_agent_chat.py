import asyncio
import importlib.util
import sys
from contextlib import suppress
from uuid import uuid4

import httpx
import pytest
from playwright.async_api import expect
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.models.function import FunctionModel

from bikesched._app.internal import override
from bikesched.contrib.pydantic_ai import BikeschedDurability
from tests.support.processes import PROJECT
from tests.support.waiting import until
from tests.web.browsers import browser, chromium, open_page, serve  # noqa: F401 (fixtures)

EXAMPLE = PROJECT / "docs" / "examples" / "agent_chat.py"
STORY = "".join(f"At milestone {number} we oiled the chain. " for number in range(1, 31))
MARKUP = '<img src=x onerror="console.log(1)"> & <b>data:</b>'


@pytest.fixture
def load(dsn, monkeypatch):
    """Loads a copy of the example, as another process would have it. Its scripted model does not pause."""
    monkeypatch.setenv("BIKESCHED_DSN", dsn)
    monkeypatch.delenv("CHAT_MODEL", raising=False)

    def load():
        spec = importlib.util.spec_from_file_location(f"agent_chat_{uuid4().hex}", EXAMPLE)
        monkeypatch.setitem(sys.modules, spec.name, example := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(example)
        example.WORD_PAUSE = 0
        return example

    return load


class Droppable:
    """An app whose open responses can be dropped. It notes the Last-Event-ID of each request for the transcript."""

    def __init__(self, app):
        self.app, self.cursors, self.requests = app, [], set()

    async def __call__(self, scope, receive, send):
        if scope["path"].endswith("/transcript"):
            self.cursors.append(dict(scope["headers"]).get(b"last-event-id"))
        self.requests.add(request := asyncio.create_task(self.app(scope, receive, send)))
        with suppress(asyncio.CancelledError):
            await request

    def drop(self):
        for request in self.requests:
            request.cancel()


class ChatPage:
    def __init__(self, page):
        self.page = page

    def text(self):
        return self.page.get_by_role("log").text_content()

    def press(self, button):
        return self.page.get_by_role("button", name=button).click()

    async def ask(self, text):
        await self.page.get_by_label("Question").fill(text)
        await self.press("Send")
        await expect(self.page.locator(".question").last).to_have_text(text)

    async def more_words(self):
        words = self.page.locator(".text")
        await expect(words.nth(await words.count() + 2)).to_be_attached()

    async def idle(self):
        await expect(self.page.get_by_role("button", name="Stop")).to_be_disabled()


async def test_in_a_browser(load, spawn, serve, open_page, tmp_path):  # noqa: F811
    """The web server runs no jobs. The first worker is the example as a script, and the second is in this process."""
    first_worker, second_worker, web = spawn(EXAMPLE, env={"PORT": 0}), load(), load()
    override(web.bikesched, None, None, {"work": False})
    app = Droppable(web.app)
    async with web.bikesched:
        chat = ChatPage(page := await open_page(await serve(app)))
        await page.goto("/")
        await chat.ask("A story, please")
        await chat.more_words()
        await chat.press("Stop")
        await chat.idle()
        told = (await chat.text()).removeprefix("A story, please").removesuffix("Stopped.")
        assert told and STORY.startswith(told) and told != STORY

        await chat.ask("Another story")
        shown = f"A story, please{told}Stopped.Another story{STORY}"
        await chat.more_words()
        app.drop()
        await until(lambda: app.cursors[-1])
        await chat.more_words()
        assert shown.startswith(await chat.text())

        first_worker.kill()
        assert await chat.text() != shown
        async with second_worker.bikesched:
            await chat.idle()
            assert await chat.text() == shown

            await chat.ask(MARKUP)
            await chat.idle()
            assert await chat.text() == f"{shown}{MARKUP}Question 3 was: {MARKUP} "
            assert await page.locator("img, b").count() == 0

            await chat.ask("A refund")
            await chat.press("Deny")
            await chat.idle()
            assert (await chat.text()).endswith("Then I will leave it. ")

            await chat.ask("A refund, really")
            await expect(page.get_by_role("button", name="Approve")).to_be_visible()
            await page.reload()
            await expect(page.get_by_role("button", name="Approve")).to_be_visible()
            await page.screenshot(path=tmp_path / "chat.png")
            assert second_worker.refunds == {}
            await chat.press("Approve")
            await chat.idle()
            assert (await chat.text()).startswith(shown)
            assert (await chat.text()).endswith("I have refunded 25 euros for order 4711. ")
            assert list(second_worker.refunds.values()) == [25]


async def test_a_page_whose_cursor_has_expired_is_told_to_start_again(load, dsn, db, bikesched_harness):
    example, chat_id = load(), uuid4()
    harness = await bikesched_harness(example.bikesched, dsn=dsn)
    await example.ask(chat_id, example.Question(id=uuid4(), text="Hello"))
    await harness.settle()
    first = await anext((await example.find(chat_id)).stream(example.TRANSCRIPT))
    await db.execute("UPDATE bikesched_streams SET expired = last")  # as a restart leaves it a week later
    response = await example.transcript(chat_id, first.cursor)
    async with asyncio.timeout(20):
        assert [event async for event in response.body_iterator][1:] == ['id:\ndata: {"kind": "expired"}\n\n']


async def test_repeats_stale_answers_and_a_failed_model_leave_the_chat_whole(load, dsn, bikesched_harness):
    example, chat_id, first = load(), uuid4(), str(uuid4())
    harness = await bikesched_harness(example.bikesched, dsn=dsn)
    client = httpx.AsyncClient(transport=httpx.ASGITransport(example.app), base_url=f"http://chat/chats/{chat_id}")

    async def post(path, **body):
        status = (await client.post(path, json=body)).status_code
        await harness.settle()
        return status

    async def refuse(messages, info):
        raise ModelHTTPError(400, "scripted")
        yield

    assert (await client.get("transcript")).status_code == 204
    assert await post("questions", id=str(uuid4()), text="") == 422
    assert [await post("questions", id=first, text="A refund") for _ in range(2)] == [202, 202]
    handle = await example.find(chat_id)
    stale = (await handle.latest(example.APPROVAL)).id
    await post(f"questions/{first}/stop")
    assert await post(f"approvals/{stale}", approved=True) == 202
    await post("questions", id=str(uuid4()), text="A refund, after all")
    assert await post(f"approvals/{stale}", approved=True) == 409
    await post(f"approvals/{(await handle.latest(example.APPROVAL)).id}", approved=False)
    assert example.refunds == {}

    BikeschedDurability.from_agent(example.agent).register_model("refusing", FunctionModel(stream_function=refuse))
    example.agent.model, scripted = "refusing", example.agent.model
    await post("questions", id=str(uuid4()), text="Hello?")
    example.agent.model = scripted
    await post("questions", id=str(uuid4()), text="Hello")
    assert (await client.get("transcript", headers={"Last-Event-ID": "nonsense"})).status_code == 400

    await handle.cancel()
    values = [item.value async for item in handle.stream(example.TRANSCRIPT)]
    assert [value.kind for value in values if not isinstance(value, str)] == [
        *("question", "approval", "stopped"),
        *("question", "approval", "answered"),
        *("question", "failed"),
        *("question", "answered"),
    ]
    assert "".join(value for value in values if isinstance(value, str)).endswith("Question 4 was: Hello ")
