"""Mailboxes in admin, the blocking face and the metrics."""

import asyncio

import pytest
from prometheus_client import CollectorRegistry

from bikesched import InvalidArgument
from bikesched.contrib.prometheus import instrument
from tests.mailboxes.support import INBOX, reader, unread


async def test_attention_lists_the_messages_that_no_job_will_take_until_they_are_discarded(app, harness):
    admin = app.admin
    handle = await app.send(INBOX, "k", 1, start=reader(app).with_options(3, delay=60))
    second = await admin.send(" inbox ", " k ", 2, idempotency_key="two", actor="ada")
    await app.send(INBOX, "k", 3, ttl=3600)
    await harness.settle()
    [held] = (await admin.job(handle.id)).mailboxes
    assert (held.name, held.key, held.unread, held.holder) == ("inbox", "k", 3, handle.id)
    assert await admin.mailboxes() == [held]
    assert not await admin.attention()

    await handle.cancel()
    await harness.settle()
    [left] = (await admin.attention()).unread
    assert (left.unread, left.holder) == (3, None)
    listed = [(m.payload, m.starts, m.expires_at is None) for m in await admin.messages(INBOX, "k")]
    assert listed == [("1", "read", True), ("2", None, True), ("3", None, False)]

    with pytest.raises(InvalidArgument, match="id or all"):
        await admin.discard(INBOX, "k")
    assert await admin.discard(INBOX, "k", id=second.id, actor="ada") == 1
    assert not (await admin.send(INBOX, "k", 2, idempotency_key="two")).created
    assert await unread(app) == [1, 3]
    await app.send(INBOX, "k", 4)
    assert await admin.discard(INBOX, "k", all=True) == 1
    assert not await admin.attention()
    assert sorted(entry.action for entry in await admin.audit(kind="mailbox", actor="ada")) == ["discard", "send"]


async def test_attention_lists_the_messages_that_a_live_holder_leaves_unread(app, harness):
    @app.handler("deaf")
    async def deaf(job):
        await job.sleep("nap", 7200)
        await job.receive("late", INBOX, "k")

    handle = await app.send(INBOX, "k", 1, start=deaf)
    await harness.advance(3500)
    assert not (await app.admin.attention()).unread
    await harness.advance(200)
    await app.send(INBOX, "unheld", 2)
    listed = [(each.key, each.unread, each.holder) for each in (await app.admin.attention()).unread]
    assert listed == [("unheld", 1, None), ("k", 1, handle.id)]
    await harness.advance(3600)
    assert [each.key for each in (await app.admin.attention()).unread] == ["unheld"]


async def test_the_blocking_face_sends_and_the_metrics_count(node):
    instrument(node, registry := CollectorRegistry())
    start = reader(node).with_options(2)

    def talk():
        message_id = node.sync.send(INBOX, "k", 1)
        assert [message.id for message in node.sync.admin.messages(INBOX, "k")] == [message_id]
        return node.sync.send(INBOX, "k", 2, start=start).result(20)

    assert await asyncio.to_thread(talk) == [1, 2]
    assert await asyncio.to_thread(registry.get_sample_value, "bikesched_messages_total", {"mailbox": "inbox"}) == 2
