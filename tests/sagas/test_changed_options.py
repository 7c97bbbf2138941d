"""A deploy adds or removes `abort=` or `compensate=` while the step is cut short. Its keys and its debts stay."""

from functools import partial

import pytest

from bikesched import PermanentError
from tests.steps.helpers import declare, start
from tests.support.nodes import reaches


async def deploy_while_it_hangs(make_node, provider, before, after, state):
    async with make_node(shutdown_timeout=0.1) as stopping:
        job_id = (await start(stopping, before)).id
        await provider.hanging.wait()
    async with make_node() as node:
        declare(node, after)
        return await reaches(node.job(job_id), state)


def paying(provider, options, fails=False):
    async def card_b(error) -> str:
        return await provider.charge("B")

    async def handler(job):
        undoing = {"compensate": provider.refund, "abort": provider.abort}
        await job.step("charge", provider.charge, fallback=card_b, **{each: undoing[each] for each in options})
        if fails:
            raise PermanentError("sold out")

    return handler


@pytest.mark.parametrize(
    ("before", "after", "function_calls"),
    [([], ["abort"], 2), (["compensate"], ["compensate", "abort"], 1), (["compensate"], ["abort"], 1)],
    ids=str,
)
async def test_adding_abort_leaves_the_key_of_a_fallback_that_has_begun(
    make_node, provider, before, after, function_calls
):
    provider.script = ["declines", "hangs"] + ["declines"] * (function_calls - 1)
    release = partial(paying, provider)
    await deploy_while_it_hangs(make_node, provider, release(before), release(after), "succeeded")
    assert provider.standing == {"B-0"} and len(set(provider.keys)) == 1


async def test_removing_abort_leaves_the_key_of_a_fallback_that_has_begun(make_node, provider):
    provider.script = ["declines", "hangs"]
    release = partial(paying, provider)
    await deploy_while_it_hangs(
        make_node, provider, release(["compensate", "abort"]), release(["compensate"]), "succeeded"
    )
    assert provider.standing == {"B-0"}


@pytest.mark.parametrize("next_call", ["works", "declines"])
async def test_a_charge_that_has_lost_its_compensation_is_not_called_undone(make_node, provider, next_call):
    provider.script = ["hangs", next_call, "declines"]
    before, after = paying(provider, ["compensate"]), paying(provider, [], fails=True)
    job = await deploy_while_it_hangs(make_node, provider, before, after, "compensation_failed")
    assert provider.standing == {"A-0"}
    assert any("no longer reaches it with compensate=" in step.error.message for step in job.steps if step.error)
