"""The examples of recurrences and limits, with every replay checked."""

import asyncio
from datetime import UTC, datetime, timedelta
from http import HTTPStatus

from docs.examples import nightly_report, rate_limit, tenant_sync, two_nodes


async def test_each_tick_runs_once_with_two_nodes_and_with_one(bikesched_harness):
    ticks = asyncio.Queue()
    east = await bikesched_harness(two_nodes.make_node("east", ticks), replay=True)
    west = await bikesched_harness(two_nodes.make_node("west", ticks), replay=True)
    await east.advance(5)
    await west.stop()
    await east.advance(5)
    numbers, nodes = zip(*(ticks.get_nowait() for _ in range(ticks.qsize())), strict=True)
    assert numbers == tuple(range(1, 21))
    assert set(nodes[10:]) == {"east"}


async def test_the_rate_holds_and_a_refusal_costs_no_attempt(bikesched_harness, capsys):
    harness = await bikesched_harness(rate_limit.bikesched, replay=True)
    rate_limit.refusals.append(rate_limit.Response(HTTPStatus.TOO_MANY_REQUESTS, retry_after=30))
    await rate_limit.bikesched.schedule_many(rate_limit.send_sms, list("abcdef"))
    for seconds, sent in [(0, 2), (29, 3), (1, 1)]:
        await harness.advance(seconds)
        assert capsys.readouterr().out.count("on attempt 1") == sent


async def test_each_customer_has_a_report_a_night_also_when_the_clocks_skip_its_hour(bikesched_harness, capsys):
    start = datetime(2031, 3, 28, 12, tzinfo=UTC)  # Berlin has no 02:00 on 30 March
    harness = await bikesched_harness(nightly_report.bikesched, replay=True, start_at=start)
    berlin, tokyo = (
        nightly_report.Customer(id=1, zone="Europe/Berlin"),
        nightly_report.Customer(id=2, zone="Asia/Tokyo"),
    )
    await nightly_report.subscribe(berlin)
    await nightly_report.subscribe(tokyo)
    await harness.advance(timedelta(days=2))
    await nightly_report.unsubscribe(tokyo)
    await harness.advance(timedelta(days=1))
    expected = [(28, 2), (28, 1), (29, 2), (29, 1), (30, 1)]
    assert capsys.readouterr().out.splitlines() == [f"report on 2031-03-{day} for customer {n}" for day, n in expected]


async def test_a_burst_of_changes_is_one_sync_for_each_tenant(bikesched_harness, capsys):
    harness = await bikesched_harness(tenant_sync.bikesched, replay=True)
    await tenant_sync.on_change(tenant_sync.Change(tenant="quiet", version=1))
    for version in range(5):
        await tenant_sync.on_change(tenant_sync.Change(tenant="busy", version=version))
        await harness.advance(0.5)
    await harness.advance(60)
    assert capsys.readouterr().out == "quiet is synced up to version 1\nbusy is synced up to version 4\n"
