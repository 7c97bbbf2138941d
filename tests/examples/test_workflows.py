"""The examples of sagas, waits and children, with every replay checked."""

from datetime import timedelta

import asyncpg
import pytest

from bikesched import JobFailed
from docs.examples import approval, chat_messages, cinema_tickets, dead_letters, fan_out, taxi_booking, webhook_fallback

MINUTE, DAY = timedelta(minutes=1), timedelta(days=1)
TRIP = taxi_booking.Trip(id="t-1", destination="the pier")


async def test_a_ride_is_charged_however_long_it_takes(bikesched_harness, capsys):
    bikesched = taxi_booking.bikesched
    harness = await bikesched_harness(bikesched, replay=True)
    booking = await bikesched.schedule(taxi_booking.book_taxi, TRIP)
    await bikesched.publish(taxi_booking.DRIVER_ACCEPTED, TRIP.id, "TX-1")
    await harness.advance(DAY)
    await bikesched.publish(taxi_booking.RIDE_ENDED, TRIP.id, 900)
    assert await booking.result() == "TX-1"
    assert capsys.readouterr().out.splitlines() == ["fare held", "driver requested for the pier", "charged 900 cents"]


async def test_with_no_driver_the_booking_is_undone_in_reverse(bikesched_harness, capsys):
    harness = await bikesched_harness(taxi_booking.bikesched, replay=True)
    booking = await taxi_booking.bikesched.schedule(taxi_booking.book_taxi, TRIP)
    await harness.advance(5 * MINUTE)
    with pytest.raises(JobFailed, match="WaitTimeout"):
        await booking.result(0)
    assert capsys.readouterr().out.splitlines()[2:] == ["request withdrawn", "fare released"]


async def test_unpaid_seats_are_held_for_ten_minutes(bikesched_harness):
    bikesched = cinema_tickets.bikesched
    harness = await bikesched_harness(bikesched, replay=True)

    async def order(order_id):
        handle = await bikesched.schedule(cinema_tickets.ORDER_TICKETS, cinema_tickets.Order(id=order_id, seats=["A1"]))
        await harness.settle()
        return handle

    await order("never paid")
    with pytest.raises(JobFailed, match="already taken: A1"):
        await (await order("too early")).result(0)
    await harness.advance(10 * MINUTE)
    await bikesched.publish(cinema_tickets.PAID, "paid")
    assert await (await order("paid")).result(0) == ["ticket for A1"]


async def test_a_payment_is_seen_at_once_with_a_webhook_and_within_the_hour_without(bikesched_harness):
    harness = await bikesched_harness(webhook_fallback.bikesched, replay=True)
    told, untold = await webhook_fallback.bikesched.schedule_many(webhook_fallback.await_payment, ["told", "untold"])
    await harness.advance(200 * MINUTE)
    webhook_fallback.provider |= {"told": "paid", "untold": "declined"}
    await webhook_fallback.on_webhook("told")
    await harness.settle()
    assert await told.result(0) == "paid"
    assert (await untold.info()).state == "waiting"
    await harness.advance(60 * MINUTE)
    assert await untold.result(0) == "declined"


@pytest.mark.parametrize(
    ("days", "decision", "stages", "result"),
    [
        (0, True, ["ask"], "approved"),
        (1, False, ["ask", "remind"], "rejected"),
        (3, True, ["ask", "remind", "escalate"], "approved"),
        (7, True, ["ask", "remind", "escalate"], "expired"),
    ],
)
async def test_an_approval_climbs_until_it_is_decided(bikesched_harness, capsys, days, decision, stages, result):
    harness = await bikesched_harness(approval.bikesched, replay=True)
    handle = await approval.bikesched.schedule(approval.approve_expense, "e-1")
    await harness.advance(days * DAY)
    await approval.bikesched.publish(approval.DECIDED, "e-1", decision)
    assert await handle.result() == result
    assert [line.split(":")[0] for line in capsys.readouterr().out.splitlines()] == stages


async def test_a_gallery_skips_what_is_no_photo(bikesched_harness):
    await bikesched_harness(fan_out.bikesched, replay=True)
    photos = [f"{n}.jpg" for n in range(9)]
    gallery = await (await fan_out.bikesched.schedule(fan_out.gallery, ["notes.txt", *photos])).result(30)
    assert gallery == fan_out.Gallery(thumbnails=[f"small/{photo}" for photo in photos], skipped=["notes.txt"])


async def test_repeated_messages_are_pushed_once_and_in_order(bikesched_harness):
    harness = await bikesched_harness(chat_messages.bikesched, replay=True)
    for text in "abacb":
        await chat_messages.receive(chat_messages.Message(id=text, room="r", text=text))
    await harness.settle()
    assert list(chat_messages.pushed.values()) == ["a", "b", "c"]


async def test_jobs_that_fail_together_on_their_only_attempt_each_leave_a_letter(bikesched_harness, capsys):
    harness = await bikesched_harness(dead_letters.bikesched)
    await dead_letters.bikesched.schedule_many(dead_letters.call_partner, list("abcde"), attempts=1)
    await harness.settle()
    assert capsys.readouterr().out.count("filed call-partner") == 5


async def test_a_job_leaves_one_dead_letter_however_often_it_fails(bikesched_harness):
    harness = await bikesched_harness(dead_letters.bikesched, replay=True)
    handle = await dead_letters.bikesched.schedule(dead_letters.call_partner, "the depot")
    await harness.advance(MINUTE)
    assert await handle.retry()
    await harness.advance(MINUTE)
    connection = await asyncpg.connect(harness.dsn)
    rows = await connection.fetch("TABLE dead_letters")
    await connection.close()
    error = "ConnectionError: the depot does not answer"
    assert [tuple(row) for row in rows] == [(handle.id, "call-partner", '"the depot"', error)]
