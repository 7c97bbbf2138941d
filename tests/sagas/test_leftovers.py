"""A job succeeds only once the effects of which its handler got no result are undone."""

import asyncio
from contextlib import suppress
from dataclasses import replace

import pytest

from bikesched import Bikesched, StepFailed, WaitTimeout, current_step
from bikesched.testing import Harness
from tests.sagas.provider import unknown_steps
from tests.steps.helpers import PATIENCE, declare, refuse, result_of, start
from tests.support.nodes import QUICK, reaches
from tests.support.waiting import until

TIMES_OUT = {"timeout": 0.2, "retry": replace(QUICK, attempts=1)}


def either_card(provider, how="except", then=None, **options):
    options = {"compensate": provider.refund, **TIMES_OUT, **options}

    async def card_b(error) -> str:
        return await provider.charge("B")

    async def pay(job):
        try:
            paid = await job.step("a", provider.charge, "A", fallback=card_b if how == "fallback" else None, **options)
        except StepFailed:
            paid = await job.step("b", provider.charge, "B", compensate=provider.refund)
        if then is not None:
            await then(job)
        return paid

    return pay


@pytest.mark.parametrize("aborts", [False, True], ids=["compensate", "abort"])
@pytest.mark.parametrize("how", ["except", "fallback"])
async def test_the_card_that_timed_out_is_refunded(node, provider, how, aborts):
    provider.script = ["hangs"]
    handle = await start(node, either_card(provider, how, abort=provider.abort if aborts else None))
    assert await handle.result(PATIENCE) == "B-1"
    assert (provider.standing, await unknown_steps(handle), len(provider.keys)) == ({"B-1"}, [], 2 if aborts else 3)


async def test_a_fallback_that_looks_up_the_charge_keeps_it(node, provider):
    provider.script = ["hangs"]

    async def handler(job):
        options = {"compensate": provider.refund, "fallback": lambda _: "A-0", **TIMES_OUT}
        return await job.step("a", provider.charge, **options)

    assert (await result_of(node, handler), provider.standing) == ("A-0", {"A-0"})


@pytest.mark.parametrize("ending", ["succeeded", "failed"])
async def test_a_point_of_no_return_keeps_only_the_second_card(node, provider, ending):
    provider.script = ["hangs"]

    async def then(job):
        await job.drop_compensations("shipped")
        if ending == "failed":
            await refuse()

    await reaches(await start(node, either_card(provider, then=then)), ending)
    assert provider.standing == {"B-1"}


@pytest.mark.parametrize("how", ["except", "fallback"])
@pytest.mark.parametrize("action", ["retry", "result", "no effect"])
async def test_an_operator_settles_it_and_the_job_succeeds_with_its_result(node, provider, how, action):
    provider.script, returns = ["hangs", "works", "declines"], []

    async def then(job):
        returns.append(job.id)

    info = await reaches(handle := await start(node, either_card(provider, how, then)), "compensation_failed")
    assert ("step 'a'" in info.error.message, provider.refunds, await unknown_steps(handle)) == (True, [], ["a"])
    assert (await node.admin.attention()).compensation_failed == 1
    if action == "retry":
        await handle.retry()
    else:
        await (handle.resolve("a", "A-0") if action == "result" else handle.resolve("a", no_effect=True))
    assert await handle.result(PATIENCE) == "B-1"
    assert provider.refunds == ([] if action == "no effect" else ["A-0"])
    assert (len(provider.keys), len(returns)) == (4 if action == "retry" else 3, 1)


async def test_a_refund_made_by_hand_settles_a_step_that_has_a_fallback(node, provider):
    provider.script = ["hangs"]
    handle = await start(node, either_card(provider, "fallback", compensate=refuse))
    await reaches(handle, "compensation_failed")
    await handle.resolve("a", no_effect=True)
    assert await handle.result(PATIENCE) == "B-1"


@pytest.mark.parametrize("interruption", ["cancel", "crash"])
async def test_an_interruption_while_it_is_undone(node, db, provider, interruption):
    provider.script, keys, go_on = ["hangs"], [], asyncio.Event()

    async def refund(charge):
        keys.append(current_step().key)
        if len(keys) == 1:
            await provider.refund(charge)
            await go_on.wait()

    handle = await start(node, either_card(provider, compensate=refund, timeout=1))
    await until(lambda: keys)
    if interruption == "cancel":
        assert await handle.cancel()
        go_on.set()
        await reaches(handle, "cancelled")
    else:
        await db.execute("UPDATE bikesched_jobs SET node_id = gen_random_uuid(); SELECT bikesched_recover(NULL)")
        assert await handle.result(PATIENCE) == "B-1"
    assert (provider.refunds, len(set(keys))) == (["A-0", "B-1"] if interruption == "cancel" else ["A-0"], 1)


async def test_a_retry_from_a_later_step_leaves_both_cards_alone(node, provider):
    provider.script = ["hangs"]
    handle = await start(node, either_card(provider, then=lambda job: job.step("mail", int)))
    await handle.result(PATIENCE)
    assert await handle.retry(from_step="mail")
    assert await handle.result(PATIENCE) == "B-1"
    assert (provider.refunds, len(provider.keys)) == (["A-0"], 3)


@pytest.mark.parametrize("parent_is", ["waiting", "cancelled", "past its timeout"])
async def test_a_parent_is_not_told_that_such_a_child_failed(node, db, provider, parent_is):
    provider.script = ["hangs", "works", "declines"]
    pay = declare(node, either_card(provider))

    async def parent(job):
        with suppress(WaitTimeout):
            return await job.call("pay", pay, timeout=3600)

    handle = await start(node, parent)
    stuck = "SELECT id FROM bikesched_jobs WHERE state = 'compensation_failed'"
    child = node.job(await until(lambda: db.fetchval(stuck)))
    await until(lambda: db.fetchval("SELECT NOT EXISTS (SELECT FROM bikesched_inbox)"))
    if parent_is == "waiting":
        await child.resolve("a", "A-0")
        assert (await handle.result(PATIENCE), provider.standing) == ("B-1", {"B-1"})
        return
    if parent_is == "cancelled":
        await handle.cancel()
        await reaches(handle, "compensation_failed")
        await handle.retry()
        await reaches(handle, "cancelled")
    else:
        await db.execute("UPDATE bikesched_steps SET deadline = now(), wake_at = now() WHERE name = 'pay'")
        await db.execute(
            "UPDATE bikesched_jobs SET wake_at = now(), changed_in = pg_current_xact_id() WHERE id = $1", handle.id
        )
        await db.execute("SELECT bikesched_notify_timer('timer', now())")
        assert await handle.result(PATIENCE) is None
        await child.retry()
    await reaches(child, "cancelled")
    assert not provider.standing


@pytest.mark.parametrize("aborts", [False, True], ids=["compensate", "abort"])
@pytest.mark.parametrize("waits", [False, True], ids=["returns", "waits"])
async def test_the_loser_of_a_race_stays_unless_it_is_aborted(node, provider, aborts, waits):
    charged, lost = asyncio.Event(), asyncio.Event()

    async def slow() -> str:
        charge = await provider.charge("A")
        charged.set()
        await lost.wait()
        return charge

    async def fast() -> str:
        await charged.wait()
        return await provider.charge("B")

    async def handler(job):
        options = {"compensate": provider.refund, "abort": provider.abort if aborts else None}
        tasks = [asyncio.create_task(job.step(fn.__name__, fn, **options)) for fn in (slow, fast)]
        [winner], [loser] = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        loser.cancel()
        lost.set()
        if waits:
            await job.sleep("later", 0.3)
        return winner.result()

    assert (await result_of(node, handler), provider.standing) == ("B-1", {"B-1"} if aborts else {"A-0", "B-1"})


async def test_the_harness_sees_no_fault_in_its_replay(dsn, provider):
    provider.script = ["hangs"]
    pay = declare(app := Bikesched(), either_card(provider))
    async with Harness(app, dsn=dsn, replay=True) as harness:
        handle = await harness.bikesched.schedule(pay)
        await harness.settle()
        assert (await handle.result(PATIENCE), provider.standing) == ("B-1", {"B-1"})
