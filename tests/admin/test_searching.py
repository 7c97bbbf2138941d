"""Finding what an operator means: by cause, by loose text, by label, and a page at a time both ways."""

import asyncio
import json

import pytest

from bikesched import Cron, InvalidArgument, PermanentError, Retry
from bikesched._model.admin import short_id
from tests.admin.filling import fill
from tests.support.nodes import reaches
from tests.support.waiting import until

# The messages of one line have one cause.
CAUSES = [
    ["HTTP 503 for order 4711 after 1.5s", "HTTP 503 for order 402 after 12s"],
    ["HTTP 402 for order 4711 after 1.5s"],
    ["status_code=500", "status_code=500\nwith a second line"],
    ["status_code=429"],
    ["HTTP 402, decline code 51 for order 7", "HTTP 402, decline code 51 for order 8"],
    ["HTTP 402, decline code 43 for order 7"],
    ["returned with code R01"],
    ["returned with code R02"],
    ["SQLSTATE 40P01"],
    ["SQLSTATE 23505"],
    ["SMTP 421"],
    ["SMTP 550"],
    ["refused (503)"],
    ["refused (402)"],
    ["no such zip code 10115", "no such zip code 94105"],
    ["[Errno 111] at 2030-01-31T09:00:00.5+01:00", "[Errno 111] at 2031-12-01T23:59:59Z"],
    ["[Errno 104] at 2030-01-31T09:00:00.5+01:00"],
    ["no order 404", "no order 7", "no order ord_9fK2", "no order deadbeef-5d1e-7b40-9c55-0d6f1c2ab7e9"],
    ["Key (name)=(Ada) already exists", "Key (name)=(Bob) already exists"],
    ["ada@example.com has 3 carts", "bob.b@example.org has 1,200 carts"],
]


async def test_a_group_is_one_cause_and_its_id_quotes_nothing(node, db):
    messages = [message for cause in CAUSES for message in cause]
    await fill(db, "failed", len(messages))
    for n, message in enumerate(messages):
        error = json.dumps({"type": "ProviderError", "message": message})
        await db.execute("UPDATE bikesched_jobs SET error = $1 WHERE reference = $2", error, f"order-{n}")
    found = []
    for group in await node.admin.failures():
        assert int(group.error_group, 16)
        assert (await node.admin.counts(error_group=group.error_group))["failed"] == group.count
        found.append(sorted(job.error.message for job in await node.admin.jobs(error_group=group.error_group)))
    assert sorted(found) == sorted(map(sorted, CAUSES))


async def test_parents_are_grouped_by_the_causes_of_their_children(node):
    @node.handler("charge")
    async def charge(job):
        raise PermanentError(f"the payment provider that we call for each order answered {job.payload} to {job.id}")

    @node.handler("order")
    async def order(job):
        await job.call("pay", "charge", job.payload)

    for handle in await node.schedule_many("order", [503, 503, 402]):
        await reaches(handle, "failed")
    assert [group.count for group in await node.admin.failures(name="order")] == [2, 1]


async def test_spaces_are_trimmed_and_a_blank_filter_never_widens_an_action(node):
    await node.schedule("mail", reference="a", queue="slow", delay=3600)
    pasted = {"name": " mail\n", "queue": "slow\u00a0", "reference": " a", "state": "scheduled ", "search": " "}
    assert len((await node.admin.jobs(**pasted)).items) == 1
    with pytest.raises(InvalidArgument, match="reference is blank"):
        await node.admin.delete(name="mail", reference=" ")
    assert (await node.admin.counts(error=""))["scheduled"] == 1


async def test_the_error_filter_finds_jobs_and_steps_that_are_being_retried(node, db):
    def down():
        raise OSError("Provider is down")

    @node.handler("pay", retry=Retry(delay=3600))
    async def pay(job):
        await job.step("charge", down, retry=Retry(delay=3600)) if job.payload else down()

    await fill(db, "failed", 3)
    by_job, by_step = await node.schedule_many("pay", [False, True])

    async def both_are_found():
        page = await node.admin.jobs(error="provider is")
        return [job.state for job in page] == ["waiting", "scheduled"] and page.items

    step_fails, job_fails = await until(both_are_found)
    assert (job_fails.id, step_fails.id, step_fails.steps[0].error.type) == (by_job.id, by_step.id, "OSError")
    assert sum((await node.admin.counts(error="error")).values()) == 5
    assert [wait.kind for handle in (by_job, by_step) for wait in (await node.admin.job(handle.id)).waits] == [
        "retry"
    ] * 2
    assert await node.admin.cancel(error="provider is") == 2


async def test_search_forgives_and_puts_parents_first(node, db):
    await fill(db, "succeeded", 25_000)

    @node.handler("part")
    async def part(job): ...

    @node.handler("invoice")
    async def invoice(job):
        await job.call("one", "part")
        await job.sleep("rest", 3600)

    parent = await node.schedule("invoice", reference="invoice/March 88")
    await until(lambda: db.fetchval("SELECT count(*) = 2 FROM bikesched_steps"))
    await reaches(parent, "waiting")

    async def found(text, **filters):
        return [(job.name, job.reference) for job in await node.admin.search(text, **filters)]

    for text in ("order-4711", " #4711", "order 4711", "Order #4711", 4711):  # too old to be among the recent jobs
        assert await found(text) == [("job-0", "order-4711")], text
    for text in (short_id(parent.id), short_id(parent.id).upper(), parent.id, parent.id.hex[-6:]):
        assert [job.id for job in await node.admin.search(text)] == [parent.id], text
    assert [name for name, _ in await found("march")] == ["invoice", "part"]
    assert [name for name, _ in await found("march", state="waiting")] == ["invoice"]
    assert await found("4711", state="failed") == await found("%") == await found("#") == await found(" ") == []


async def test_jobs_are_found_by_group_recurrence_node_and_event(make_node):
    node = make_node(node_name="here")

    @node.handler("sync")
    async def sync(job):
        await job.wait_for_event("go", "go", job.payload)
        await asyncio.Event().wait()

    await node.start()
    ada, bob = await node.schedule("sync", 1, group="ada"), await node.schedule("sync", 2, group="bob")
    for name in ("daily", "other"):
        await node.recurring(name).set("report", Cron("0 3 1 1 *"))
        await node.recurring(name).run_now()
    await reaches(ada, "waiting"), await reaches(bob, "waiting")
    assert [(wait.kind, wait.step) for wait in (await node.admin.job(ada.id)).waits] == [("event", "go")]
    known = await node.admin.known()
    assert (set(known.names) - {"report"}, known.queues, known.events) == ({"sync"}, ("default",), ("go",))
    event = await node.publish("go", 1)
    await reaches(ada, "running")
    [working] = await node.admin.nodes()

    async def daily_run():
        return (await node.recurring("daily").info()).job_id

    for filters, expected in [
        ({"group": "bob"}, [bob.id]),
        ({"group": "bob", "state": "running"}, []),
        ({"recurrence": "daily"}, [await until(daily_run)]),
        ({"node": "here"}, [ada.id]),
        ({"node": working.id, "group": "ada"}, [ada.id]),
        ({"node": "elsewhere"}, []),
        ({"event": event}, [ada.id]),
        ({"event": event, "id": bob.id}, []),
    ]:
        assert [job.id for job in await node.admin.jobs(**filters)] == expected, filters
        assert sum((await node.admin.counts(**filters)).values()) == len(expected), filters
    assert await node.admin.cancel(node="here") == await node.admin.cancel(group="bob") == 1


async def test_lists_page_both_ways(node, db):
    await fill(db, "succeeded", 23, at_once=4, names=2), await fill(db, "failed", 11, at_once=3)
    await db.execute("UPDATE bikesched_jobs SET group_key = 'tenant'")
    for n in range(12):
        await node.publish("tick", n % 2)
    lists = [(node.admin.jobs, {}), (node.admin.jobs, {"group": "tenant"}), (node.admin.jobs, {"error": "order"})]
    for read, filters in [*lists, (node.admin.events, {}), (node.admin.events, {"key": 0})]:
        pages = [await read(limit=5, **filters)]
        while pages[-1].next:
            pages.append(await read(limit=5, after=pages[-1].next, **filters))
        assert pages[0].previous is None
        assert [item for page in pages for item in page] == (await read(**filters)).items
        assert [await read(limit=5, before=page.previous, **filters) for page in pages[1:]] == pages[:-1]
    for name in "abcd":
        await node.recurring(name).set("report", Cron("0 3 * * *"))
    assert [info.id for info in await node.admin.recurring(before="d", limit=2)] == ["b", "c"]
    assert await node.admin.recurring(before="a") == []
