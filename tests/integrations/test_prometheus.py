import asyncio

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from bikesched.contrib import prometheus
from tests.support.nodes import QUICK
from tests.support.waiting import until


@pytest.fixture
def registry():
    return CollectorRegistry()


def scrape(registry):
    """Each sample under its name and the values of its labels, in the order of their names."""
    return {
        (sample.name.removeprefix("bikesched_"), *dict(sorted(sample.labels.items())).values()): sample.value
        for metric in registry.collect()
        for sample in metric.samples
    }


async def test_runs_are_counted_by_outcome_and_a_suspension_is_no_failure(node, registry):
    prometheus.instrument(node, registry)

    @node.handler("order", retry=QUICK, queue="shop")
    async def order(job):
        if job.attempt == 1:
            raise OSError("once")
        await job.step("pack", asyncio.sleep, 0.05)
        await job.sleep("rest", 0.2)

    await node.schedule(order)
    await node.publish("paid", "key")
    await until(lambda: ("attempts_total", "order", "succeeded", "shop") in scrape(registry))
    samples = scrape(registry)
    assert {key: value for key, value in samples.items() if key[0].endswith(("_total", "_count"))} == {
        ("scheduled_total", "order"): 1,
        ("events_total", "paid"): 1,
        ("claims_total", "order", "shop"): 3,
        ("attempts_total", "order", "retrying", "shop"): 1,
        ("attempts_total", "order", "suspended", "shop"): 1,
        ("attempts_total", "order", "succeeded", "shop"): 1,
        ("steps_total", "order", "succeeded"): 1,
        ("queue_delay_seconds_count", "order", "shop"): 3,
        ("run_seconds_count", "order", "shop"): 3,
    }
    assert samples["run_seconds_sum", "order", "shop"] >= 0.04


@pytest.mark.parametrize("from_a_thread", [True, False])
async def test_depth_and_age_count_only_what_is_due(node, db, registry, from_a_thread):
    prometheus.instrument(node, registry)
    await node.schedule_many("unhandled", [1, 2], queue="mail")
    await db.execute("UPDATE bikesched_jobs SET run_at = run_at - interval '1 h', created_at = now() - interval '1 h'")
    await node.schedule("unhandled", queue="mail", delay=3600)

    async def with_gauges():
        samples = await asyncio.to_thread(scrape, registry) if from_a_thread else scrape(registry)
        return ("queue_depth", "mail") in samples and samples

    samples = await until(with_gauges)
    assert samples["queue_depth", "mail"] == 2
    assert 3590 < samples["queue_age_seconds", "mail"] < 3700
    assert b'bikesched_queue_paused{queue="mail"} 0.0' in generate_latest(registry)


async def test_each_scrape_on_the_loop_is_current_and_its_connection_ends_with_the_node(
    node, db, registry, monkeypatch
):
    monkeypatch.setattr(prometheus, "ON_LOOP_TIMEOUT", 20)
    prometheus.instrument(node, registry)
    for depth in (1, 2):
        await node.schedule("unhandled")
        samples = scrape(registry)
        assert samples["queue_depth", "default"] == samples["scheduled_total", "unhandled"] == depth
    await node.stop()
    await until(lambda: db.fetchval("SELECT count(*) = 1 FROM pg_stat_activity WHERE datname = current_database()"))


async def test_while_the_database_hangs_a_scrape_has_counters_and_no_stale_gauges(make_node, proxy, registry):
    prometheus.instrument(node := make_node(proxy.dsn, work=False), registry)
    await node.start()
    await node.schedule("a")

    async def has_depth():
        return ("queue_depth", "default") in await asyncio.to_thread(scrape, registry)

    await until(has_depth)
    proxy.freeze()
    samples = await asyncio.wait_for(asyncio.to_thread(scrape, registry), 10)
    assert samples["scheduled_total", "a"] == 1
    assert ("queue_depth", "default") not in samples
    proxy.restore()
    await until(has_depth)


async def test_names_made_from_data_cannot_grow_the_series_without_bound(node, registry, monkeypatch):
    monkeypatch.setattr(prometheus, "MAX_SERIES", 2)
    prometheus.instrument(node, registry)
    for name in "abcdea":
        await node.publish(name, "key")
    counts = {key[1]: value for key, value in scrape(registry).items() if key[0] == "events_total"}
    assert counts == {"a": 2, "b": 1, "(other)": 3}


WORKER = """
from bikesched import Bikesched
from bikesched.contrib import prometheus

prometheus.instrument(bikesched := Bikesched())

@bikesched.handler("quick")
async def quick(job): ...

with bikesched.sync:
    bikesched.sync.schedule(quick).result(30)
"""


async def test_in_multiprocess_mode_the_workers_add_up(spawn, dsn, tmp_path, registry):
    workers = [spawn("-c", WORKER, env={"BIKESCHED_DSN": dsn, "PROMETHEUS_MULTIPROC_DIR": tmp_path}) for _ in "ab"]
    assert [await worker.wait(60) for worker in workers] == [0, 0]
    MultiProcessCollector(registry, tmp_path)
    samples = scrape(registry)
    assert samples["attempts_total", "quick", "succeeded", "default"] == 2
    assert samples["run_seconds_count", "quick", "default"] == 2


async def test_unread_messages_are_summed_by_mailbox(node):
    registry = CollectorRegistry()
    prometheus.instrument(node, registry)
    for mailbox, key in [("chat", "a"), ("chat", "a"), ("chat", "b"), ("stop", "a")]:
        await node.send(mailbox, key)

    async def unread():
        samples = await asyncio.to_thread(scrape, registry)
        return (samples.get(("mailbox_unread", "chat")), samples.get(("mailbox_unread", "stop"))) == (3, 1)

    await until(unread)
