from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest

from bikesched import InvalidArgument, JobState, TypedJob
from tests.admin.filling import fill


async def all_pages(list_page, **arguments):
    items, after = [], None
    while True:
        page = await list_page(after=after, **arguments)
        items += page.items
        if (after := page.next) is None:
            return items
        assert page.items


@pytest.mark.parametrize(("at_once", "limit"), [(1, 50), (7, 13), (200, 30)])
async def test_pages_hold_every_job_once_and_in_order(node, db, at_once, limit):
    await fill(db, "succeeded", 400, at_once, names=3)
    await fill(db, "failed", 200, at_once, names=5)
    for filters, where in [
        ({}, "true"),
        ({"state": "failed"}, "state = 'failed'"),
        ({"name": "job-0"}, "name = 'job-0'"),
    ]:
        expected = await db.fetch(f"SELECT id FROM bikesched_jobs WHERE {where} ORDER BY created_at DESC, id DESC")
        found = await all_pages(node.admin.jobs, limit=limit, **filters)
        assert [job.id for job in found] == [row["id"] for row in expected]


async def test_each_filter_finds_and_counts_the_same_jobs(node):
    mail = await node.schedule("mail", reference=4711, queue="slow")
    between = await node.admin.now()
    order = await node.schedule("order", idempotency_key="4711")
    other = await node.schedule("order", reference="other")
    await other.cancel()
    for filters, expected in [
        ({"id": str(mail.id).upper()}, [mail]),
        ({"id": [mail.id, other.id, uuid4()]}, [other, mail]),
        ({"id": []}, []),
        ({"state": JobState.CANCELLED}, [other]),
        ({"state": ["scheduled", "scheduled", "failed"]}, [order, mail]),
        ({"name": TypedJob("order", None, None), "state": None}, [other, order]),
        ({"queue": "slow"}, [mail]),
        ({"reference": 4711}, [mail]),
        ({"reference": 4711, "name": "order"}, []),
        ({"search": 4711}, [order, mail]),
        ({"search": other.id}, [other]),
        ({"created_after": between}, [other, order]),
        ({"created_before": between}, [mail]),
    ]:
        assert [job.id for job in await all_pages(node.admin.jobs, limit=1, **filters)] == [h.id for h in expected]
        assert sum((await node.admin.counts(**filters)).values()) == len(expected), filters
    assert await node.admin.suggest("71") == ["4711"]


@pytest.mark.parametrize("at_once", [1, 5_000])
async def test_a_rare_error_is_found_behind_many_others(node, db, at_once):
    await fill(db, "failed", 12_000, at_once)
    await db.execute("""UPDATE bikesched_jobs SET error = '{"type": "Odd", "message": "100% _wrong_"}'
                        WHERE reference IN ('order-3', 'order-11990')""")
    found = await all_pages(node.admin.jobs, error="ODD: 100% _")
    assert [job.reference for job in found] == ["order-11990", "order-3"]
    assert (await node.admin.jobs(error="%%")).items == []
    assert await node.admin.retry(error="odd") == 2


async def test_failures_are_grouped_by_error_and_a_flood_hides_no_other_name(node, db):
    await fill(db, "failed", 6_000)
    await db.execute("""
        UPDATE bikesched_jobs SET name = 'rare', error = jsonb_build_object(
            'type', 'HTTPError',
            'message', 'intent pi_' || md5(reference) || '1 of ' || id || E' is gone\n' || reference)
        WHERE reference IN ('order-0', 'order-1')""")
    flood, rare = await node.admin.failures()
    assert (flood.name, flood.count, flood.at_least) == ("job-0", 4_998, True)
    assert (rare.name, rare.count, rare.at_least) == ("rare", 2, False)
    assert await node.admin.retry(name=rare.name, state=rare.state, error_group=rare.error_group) == 2


async def test_events_are_listed_by_name_key_and_reference(node):
    ids = [await node.publish(f"event-{n % 2}", n % 3, n, reference=n % 4) for n in range(12)]
    for filters, numbers in [
        ({}, range(12)),
        ({"name": "event-1"}, range(1, 12, 2)),
        ({"key": 0}, range(0, 12, 3)),
        ({"name": "event-0", "key": 0}, [0, 6]),
        ({"reference": 1}, [1, 5, 9]),
        ({"reference": 1, "key": 2}, [5]),
    ]:
        found = await all_pages(node.admin.events, limit=2, **filters)
        assert [(event.id, event.payload) for event in found] == [(ids[n], str(n)) for n in reversed(numbers)]
    assert (await node.admin.events(values=False)).items[0].payload is None


async def test_a_wrong_argument_is_named(node):
    for name, value in [
        ("id", "4711"),
        ("state", "broken"),
        ("state", 7),
        ("name", "a\0b"),
        ("queue", "x" * 201),
        ("error_group", "KeyError: #"),
        ("before", "page-1"),
        ("reference", "x" * 501),
        ("parent", 3),
        ("error", "\ud800"),
        ("created_after", datetime(2030, 1, 1)),
        ("after", "page-2"),
        ("after", "9" * 30 + "-" + "0" * 32),
        ("limit", 0),
        ("colour", "red"),
    ]:
        with pytest.raises(InvalidArgument, match=name):
            await node.admin.jobs(**{name: value})
    extremes = {"created_after": datetime.min.replace(tzinfo=UTC), "created_before": datetime.max.replace(tzinfo=UTC)}
    assert (await node.admin.jobs(**extremes)).items == []
    with pytest.raises(InvalidArgument, match="period"):
        await node.admin.activity(period=timedelta(0))
