from tests.mailboxes.support import INBOX, left_in_doubt, reader
from tests.support.nodes import reaches
from tests.web.conftest import text_of


async def test_a_jobs_page_shows_its_mailbox_and_sends_it_a_message(node, client):
    handle = await node.schedule(reader(node), 1)
    await reaches(handle, "waiting")
    page = await client.get(f"jobs/{handle.id}")
    assert "It waits for a message in inbox with the key k." in text_of(page)
    assert "inbox k 0 this job" in text_of(page)
    form = await client.follow(page, "Send")
    assert "message is missing" in text_of(await client.agree(form, name="inbox", key="k", message=" "))
    for _ in range(2):  # a form that is submitted twice sends once
        assert (await client.agree(form, name="inbox", key="k", message="7")).url == page.url
    assert await handle.result(20) == [7]
    assert await node.admin.messages(INBOX, "k") == []


async def test_messages_that_no_job_will_take_are_shown_and_discarded(node, connect):
    await node.send("<b>chat", "a&b", "secret")
    client = connect()
    overview = await client.get("")
    assert "No job will take 1 message in <b>chat with the key a&b." in text_of(overview)
    page = await client.follow(await client.follow(await client.get("events"), "Unread messages"), "&lt;b&gt;chat")
    assert "secret" not in page.text
    assert "secret" in (await connect(show_payloads=True).get(page.url)).text
    assert "No message is unread" in text_of(await client.agree(page))
    assert "discard" in text_of(await client.get("audit?kind=mailbox")).lower()


async def test_a_message_in_doubt_is_shown_and_redelivered(node, client, db):
    await left_in_doubt(node, db)
    assert "A crash has left 1 message in doubt in inbox with the key k." in text_of(await client.get(""))
    assert "inbox k 0, and 1 in doubt" in text_of(await client.get("mailboxes"))
    page = await client.get("mailbox?name=inbox&key=k")
    assert "In doubt" in text_of(page)
    assert "In doubt" not in text_of(await client.agree(page))
    assert [message.taken_by for message in await node.admin.messages(INBOX, "k")] == [None]
