from bikesched import Bikesched, Mailbox
from tests.cli.test_changed_handlers import check  # noqa: F401 (a fixture)
from tests.mailboxes.support import INBOX, left_in_doubt, reader


async def test_messages_are_sent_listed_and_discarded(cli, node):
    first = (await cli("send", "inbox", "k", "1", "--idempotency-key", "one", "--json")).json
    assert "nothing was sent" in (await cli("send", "inbox", "k", "1", "--idempotency-key", "one")).err
    assert "not JSON" in (await cli("send", "inbox", "k", "{")).err
    await cli("send", "inbox", "k", "2")
    assert "no job" in (await cli("mailboxes", "list")).out
    assert "no job holds 'inbox' for the key 'k': 2 messages" in " ".join((await cli("doctor")).out.split())
    assert [
        each["payload"] for each in (await cli("mailboxes", "show", "inbox", "k", "--payloads", "--json")).json
    ] == [
        "1",
        "2",
    ]
    assert "--id or --all" in (await cli("mailboxes", "discard", "inbox", "k")).err
    assert (await cli("mailboxes", "discard", "inbox", "k", "--id", first["id"])).out == "Discarded 1 message.\n"

    reader(node)
    assert (await cli("send", "inbox", "k", "3", "--start", "read", "--start-payload", "2")).code == 0
    [job] = await node.admin.jobs(name="read")
    assert await node.job(job.id).result(20) == [2, 3]
    assert "Mailbox" in (await cli("jobs", "show", job.id)).out


async def test_a_message_in_doubt_is_reported_and_redelivered(cli, node, db):
    handle, message_id = await left_in_doubt(node, db)
    assert "a crash has left 1 message in doubt in 'inbox'" in " ".join((await cli("doctor")).out.split())
    assert [each["taken_by"] for each in (await cli("mailboxes", "show", "inbox", "k", "--json")).json] == [
        str(handle.id)
    ]
    assert "unread again" in (await cli("mailboxes", "redeliver", "inbox", "k", "--id", message_id)).out
    assert "has no message" in (await cli("mailboxes", "redeliver", "inbox", "k", "--id", message_id)).err


async def test_check_replays_a_restarted_conversation_and_takes_no_message(check, bikesched_harness, dsn):  # noqa: F811
    def release(turns=3, inbox=INBOX):
        app = Bikesched()

        @app.handler("chat")
        async def chat(job):
            for turn in range(turns):
                await job.receive(f"turn-{job.restarts}-{turn}", inbox, "k")
            await job.restart()

        return app

    harness = await bikesched_harness(app := release(), dsn=dsn)
    await app.schedule("chat")
    for n in range(5):
        await app.send(INBOX, "k", n)
    await harness.settle()
    await app.queue("default").pause()
    await app.send(INBOX, "k", 5)
    assert (await check(release())).code == 0
    assert "would be held" in (await check(release(turns=1))).out
    assert "would fail" in (await check(release(inbox=Mailbox("inbox", str)))).out
    assert [message.payload for message in await app.admin.messages(INBOX, "k")] == ["5"]
