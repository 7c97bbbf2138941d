from tests.mailboxes.support import reader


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
