"""Children that succeeded are undone with their parent."""

import asyncio
from collections import Counter
from dataclasses import dataclass
from functools import partial

import pytest

from bikesched import Job, PermanentError, current_step
from tests.steps.helpers import declare, error_of, note, refuse, start
from tests.support.nodes import reaches
from tests.support.waiting import until


@dataclass
class Booking:
    seat: int


async def book(job: Job[int]) -> Booking:
    if job.payload < 0:
        raise PermanentError("no such seat")
    return Booking(job.payload)


def succeeded(db, count):
    async def check():
        return await db.fetchval("SELECT count(*) FROM bikesched_jobs WHERE state = 'succeeded'") == count

    return until(check)


@pytest.mark.parametrize("method", ["call", "spawn", "map"])
async def test_a_child_is_undone_though_its_parent_never_saw_its_result(node, db, method):
    child, undone = declare(node, book, queue="children"), []

    async def parent(job):
        await job.step("before", int, compensate=partial(note, undone))
        await getattr(job, method)("seat", child, [7] if method == "map" else 7, compensate=partial(note, undone))
        await job.sleep("long", 600)

    await node.queue("children").pause()
    await reaches(handle := await start(node, parent), "waiting")
    await node.queue("default").pause()
    await node.queue("children").resume()
    await succeeded(db, 1)
    await handle.cancel()
    await node.queue("default").resume()
    await reaches(handle, "cancelled")
    assert undone == [Booking(7), 0]


async def test_a_failed_map_undoes_the_children_that_succeeded_last_first_with_one_record(node, monkeypatch):
    monkeypatch.setattr("bikesched._run.unwind.children.PAGE", 2)
    child, undone = declare(node, book), {}

    async def unbook(booking):
        undone[current_step().key] = booking.seat

    async def parent(job):
        await job.map("seats", child, [0, 1, 2, 3, 4, -1, 6], parallelism=1, compensate=unbook)

    info = await reaches(await start(node, parent), "failed")
    assert list(undone.values()) == [4, 3, 2, 1, 0]
    assert [step.name for step in info.steps if step.kind == "compensation"] == ["bikesched:unwind:undo:seats"]


async def test_only_the_children_whose_compensation_failed_are_tried_again(node):
    child, calls, broken = declare(node, book), Counter(), {1: PermanentError, 2: OSError}

    async def unbook(booking):
        calls[booking.seat, current_step().key] += 1
        if booking.seat in broken:
            raise broken[booking.seat]

    async def parent(job):
        await job.map("seats", child, range(4), compensate=unbook)
        await refuse()

    await reaches(handle := await start(node, parent), "compensation_failed")
    broken.clear()
    await handle.retry()
    await reaches(handle, "failed")
    assert [(seat, count) for (seat, _), count in calls.items()] == [(3, 1), (2, 4), (1, 4), (0, 1)]


async def test_undoing_a_map_goes_on_from_where_its_node_stopped(make_node, monkeypatch):
    monkeypatch.setattr("bikesched._run.unwind.children.SAVE_EVERY", 0)
    calls, stuck = [], asyncio.Event()

    async def unbook(booking):
        calls.append(booking.seat)
        if booking.seat == 1 and not stuck.is_set():
            stuck.set()
            await asyncio.Event().wait()

    async def parent(job):
        await job.map("seats", child, range(4), compensate=unbook)
        await refuse()

    async with make_node(shutdown_timeout=0.1) as stopping:
        child = declare(stopping, book)
        job_id = (await start(stopping, parent)).id
        await stuck.wait()
    async with make_node() as node:
        declare(node, parent)
        await reaches(node.job(job_id), "failed")
    assert calls == [3, 2, 1, 1, 0]


async def test_a_child_that_was_deleted_after_its_parent_saw_it_is_undone(node, db):
    child, undone = declare(node, book), []

    async def parent(job):
        await job.call("seat", child, 7, compensate=partial(note, undone))
        await job.step("seen", undone.append, "seen")
        await job.sleep("long", 600)

    handle = await start(node, parent)
    await until(lambda: undone)
    await db.execute("DELETE FROM bikesched_jobs WHERE parent_id IS NOT NULL")
    await handle.cancel()
    await reaches(handle, "cancelled")
    assert undone == ["seen", Booking(7)]


async def test_a_parent_is_not_undone_until_its_child_is(node):
    booked, broken = set(), True

    async def unbook(_):
        await asyncio.sleep(0.1)
        if broken:
            raise PermanentError
        booked.clear()

    async def child(job):
        await job.step("book", booked.add, "seat", compensate=unbook)
        await refuse()

    async def parent(job):
        await job.call("seat", "child")

    declare(node, child)
    info = await reaches(handle := await start(node, parent), "compensation_failed")
    assert "step 'seat': its child" in info.steps[-1].error.message
    broken = False
    await handle.retry()
    await reaches(handle, "failed")
    assert not booked


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"compensate": print, "detach": True}, "a detached child"), ({"compensate": 1}, "must be a function")],
)
async def test_a_compensation_that_could_not_work_is_refused(node, db, options, cause):
    async def parent(job):
        await job.spawn("seat", "book", 1, **options)

    assert cause in (await error_of(await start(node, parent))).message
    assert await db.fetchval("SELECT count(*) FROM bikesched_jobs") == 1
