"""Faults between the nodes and PostgreSQL."""

import asyncio
import time

from tests.stress.stage import SLACK
from tests.support.proxy import Proxy
from tests.support.waiting import until


async def cut_off(trial):
    """One node loses the database, first with errors, then by a hang. Its handlers must stop before its jobs move."""
    for fault in (Proxy.cut, Proxy.freeze):
        async with trial.stage(proxied=True, schema=fault.__name__ + "_off") as stage:
            handle, node, release = await stage.hold()
            stage.ledger.note("cut", node.pid)
            fault(stage.proxies[node.name])
            await until(lambda handle=handle: len(stage.holders(handle)) > 1, trial.progress_timeout)
            release()
            stage.proxies[node.name].restore()
            await stage.expect_resumption()


async def hang(trial):
    """Every open connection goes silent for good, one of them inside a transaction step. New ones work."""
    async with trial.stage(proxied=True) as stage:
        handle, _, release = await stage.hold("held_transaction")
        began = time.monotonic()
        for proxy in stage.proxies.values():
            proxy.freeze(existing_only=True)
        await asyncio.gather(*map(stage.round_trip, stage.nodes))
        took = time.monotonic() - began
        trial.report.measure("seconds until every node works again", took, at_most=stage.node_timeout + SLACK)
        release()
        await stage.traffic.result(handle, trial.progress_timeout)


async def lost_answers(trial):
    """The database commits, and its answer never arrives: to schedules, claims, steps, outcomes and COMMIT."""
    async with trial.stage(proxied=True) as stage:
        proxies, wanted = list(stage.proxies.values()), trial.scaled(150, least=15)

        def dropped():
            return sum(proxy.answers_dropped for proxy in proxies)

        for _ in range(20 * wanted):
            if dropped() >= wanted:
                break
            marker = trial.random.choice([b"", b"COMMIT", b"plain", b"transfer", b"approv", b"succeeded", b"child"])
            trial.random.choice(proxies).drop_next_answer(marker)
            await asyncio.sleep(0.05)
        trial.report.measure("answers lost", dropped(), at_least=wanted)


async def latency(trial):
    """50 ms on every round trip."""
    async with trial.stage(proxied=True, node_timeout=10) as stage:
        for proxy in stage.proxies.values():
            proxy.latency = 0.05
        await stage.traffic.flood(trial.scaled(10_000), over=trial.scaled(6, least=2))
        trial.report.measure("seconds from schedule to result", await stage.round_trip(stage.nodes[0]))
